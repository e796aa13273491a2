"""Numerical building blocks that are independent of models."""
