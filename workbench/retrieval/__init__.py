"""Embedding, search, and the field's protocols and scores."""
