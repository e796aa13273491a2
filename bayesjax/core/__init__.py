"""The types that every method shares."""
