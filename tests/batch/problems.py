"""A normal mean with a closed form, and a method that compiles quickly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import stats

import bayesjax as bj

# A `memory` for blocks of 8 data sets. Every test of the built-in stages shares that one compiled program.
BLOCK_MEMORY = 2e6


def compute_log_prior(params, data):
    return norm.logpdf(params["mean"], 0, data["sd"])


def compute_log_likelihood(params, data):
    return norm.logpdf(data["y"], params["mean"]).sum()


def build_model():
    return bj.Model(
        {"mean": bj.real()}, compute_log_prior, compute_log_likelihood, {"y": np.zeros(12), "sd": 2.0}
    )


def assert_matches_closed_form(results, samples, sd=2.0):
    expected = [
        stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + prior_sd**2)
        for y, prior_sd in zip(samples, np.broadcast_to(sd, len(samples)), strict=True)
    ]
    assert results.reliable.all() and results.stderr.max() <= 0.01
    assert (np.abs(results.log_z - expected) < 5 * results.stderr).all()


@dataclasses.dataclass(frozen=True)
class GridSum(bj.Method):
    """The rectangle rule on [-10, 10]. The key shifts the grid, and sets the reported error."""

    name = "grid_sum"
    requires_prior_scan = False

    step: float = 0.05

    def run(self, state):
        shift = jax.random.uniform(state.key)
        points = (np.arange(-10, 10, self.step) + self.step * shift)[:, None]
        log_terms = state.model.log_densities(points) + np.log(self.step)
        log_z = jax.nn.logsumexp(log_terms)
        status = jnp.where(log_terms[-1] < log_z - 20, int(bj.Status.OK), int(bj.Status.MISSED_MASS))
        return bj.MethodResult(log_z, 1e-6 * (1 + shift), status, evaluations=len(points))
