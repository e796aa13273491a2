"""Searches that describe a posterior: its modes, its symmetries and its dependence structure."""
