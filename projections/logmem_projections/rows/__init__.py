"""The keys and the types of the projection's rows."""

# Pickles name a class by its module, and users hold pickles that name this one.
from logmem_projections.rows.types import Entry, Item

__all__ = ["Entry", "Item"]
