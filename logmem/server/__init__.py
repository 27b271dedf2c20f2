"""`logmem serve`: the daemon, and the store over HTTP.

A request passes `access` (whose token, and how often), and then one of `routes/`, `calls` (for
`connect`) or `mcp`. Whatever shows or takes a version or a position does so through `tenant`.
Only `tokens` works without the extra.
"""
