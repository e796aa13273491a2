"""Markov kernels, their warm-up and their diagnostics."""
