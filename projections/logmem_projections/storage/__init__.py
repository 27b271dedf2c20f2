"""LMDB made safe to share: locks with deadlines, damage checks, and swappable generations."""
