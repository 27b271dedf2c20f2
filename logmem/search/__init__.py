"""Ranked recall: searcher.py is the way in, indexes.py holds the indexes, semantic.py embeds.

Nothing here runs, and no index exists, until a scope is searched.
"""
