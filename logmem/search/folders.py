"""The folders under projection/ that search keeps. Rows of another version go in another."""

KEYWORDS = "keywords.3"
# Vectors cost money to make, so this store syncs its commits, and outlives replays and restores.
VECTORS = "vectors.2"
