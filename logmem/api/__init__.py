"""`Memory` and `open`: checking what callers pass, and turning it into events and queries."""
