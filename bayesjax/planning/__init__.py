"""The selection of methods for a model, and the calls that need it."""
