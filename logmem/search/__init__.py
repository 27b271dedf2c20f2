"""Ranked recall: keeping indexes caught up, embedding, and the entry point in searcher.py.

Nothing here runs, and no index exists, until a scope is searched.
"""
