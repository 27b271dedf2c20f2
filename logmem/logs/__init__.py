"""The two logs, behind one small interface."""
