import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from bayesjax.numerics.precision import full_precision


@pytest.fixture
def integrate_density():
    """Return the log integral of a model's density in up to 3 dimensions, on a sinh-spaced grid."""

    def integrate(model):
        step = 0.02 if model.dim < 3 else 0.08
        nodes = np.meshgrid(*[np.arange(-3.6, 3.6, step) + 0.003] * model.dim)
        nodes = np.stack(nodes, -1).reshape(-1, model.dim)
        with full_precision(float64=True):
            log_densities = np.asarray(jax.jit(jax.vmap(model.log_density))(np.sinh(nodes)))
        terms = log_densities + np.log(step * np.cosh(nodes)).sum(1)
        return logsumexp(terms[~np.isnan(terms)])

    return integrate
