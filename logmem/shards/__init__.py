"""A sharded log: a control log, and a topic for each shard. Each is a whole store of its own.

`router` is the back end that a handle holds. It sends each call to the shards that it concerns,
which `shard_cache` opens on first use, or which `group` says that another server holds.
"""
