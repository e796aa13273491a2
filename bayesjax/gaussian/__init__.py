"""Probabilities of boxes under a multivariate normal, and draws inside them."""

from bayesjax.gaussian.probability import log_probability
from bayesjax.gaussian.truncated import sample_truncated

__all__ = ["log_probability", "sample_truncated"]
