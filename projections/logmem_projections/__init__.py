"""logmem's core: events, folds and queries over LMDB. Private: import `logmem` instead."""
