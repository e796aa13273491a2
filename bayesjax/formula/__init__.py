"""Regressions from a formula and a frame."""
