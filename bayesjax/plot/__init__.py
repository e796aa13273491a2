"""Figures with matplotlib. Each function takes optional axes, and returns the axes that it drew on."""

from bayesjax.plot.estimates import overlap, proposal, running_estimate, weights
from bayesjax.plot.models import inclusion, model_trace, predictive_bands, probabilities, sensitivity

__all__ = [
    "inclusion",
    "model_trace",
    "overlap",
    "predictive_bands",
    "probabilities",
    "proposal",
    "running_estimate",
    "sensitivity",
    "weights",
]
