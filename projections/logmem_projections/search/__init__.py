"""Ranked recall: text to terms, terms to index rows, and rows to scores."""
