"""Proposal families, and their fits to weighted points."""
