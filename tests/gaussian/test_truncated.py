import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax.gaussian.chain import sample_by_chains
from bayesjax.gaussian.weighted import WeightedSampler
from bayesjax.numerics.pytree import frozen

KEY = jax.random.key(0)
NUM_DRAWS = 1000
sample_truncated = bj.gaussian.sample_truncated


def test_exact_draws_in_correlated_orthant_and_far_tails():
    cov, lower = np.eye(8), np.array([0, 0, 0, 0, 0, 5.5, 10, 40])
    cov[:5, :5] += 1
    draws = sample_truncated(KEY, 0, cov, lower, None, NUM_DRAWS)
    assert draws.reliable and draws.exact and (draws.values > lower).all()
    np.testing.assert_array_equal(draws.values, sample_truncated(KEY, 0, cov, lower, None, NUM_DRAWS).values)

    orthant, tails = np.split(draws.values, [5], 1)
    stderr = tails.std(0) / np.sqrt(NUM_DRAWS)
    np.testing.assert_array_less(abs(tails.mean(0) - [5.671410, 10.098093, 40.024969]), 4 * stderr)
    proposals = np.random.default_rng(0).multivariate_normal(np.zeros(5), cov[:5, :5], 100_000)
    reference = proposals[(proposals > 0).all(1)]
    for direction in [*np.eye(5), np.ones(5)]:
        assert stats.ks_2samp(orthant @ direction, reference @ direction).pvalue > 1e-4


@frozen
class FoldedNormalSampler(WeightedSampler):
    """Standard normal proposals for a target whose |x| is N(distance, sd^2)."""

    distance: float
    sd: float
    dim = 4
    cost = 1e6

    def draw(self, uniforms, seed=None):
        x = jax.scipy.special.ndtri(uniforms)
        return x, jnp.sum(x**2 - ((jnp.abs(x) - self.distance) / self.sd) ** 2, 1) / 2


def test_chains_adapt_step_size_or_return_not_converged():
    draws = sample_by_chains(KEY, FoldedNormalSampler(0.0, 0.2), NUM_DRAWS)
    assert draws.reliable
    assert np.std(draws.values) == pytest.approx(0.2, rel=4 / float(8 * draws.ess) ** 0.5)
    assert sample_by_chains(KEY, FoldedNormalSampler(2.0, 0.02), NUM_DRAWS).status == bj.Status.NOT_CONVERGED


@pytest.mark.parametrize(
    ("lower", "options", "message"),
    [
        (1, {"num_draws": 5}, "the box is empty"),
        (2, {"num_draws": 5}, "lower is above upper"),
        (0, {"num_draws": 0}, "num_draws"),
        (0, {"num_draws": 5, "method": "gibbs"}, "method"),
    ],
)
def test_invalid_input_raises(lower, options, message):
    with pytest.raises(ValueError, match=message):
        sample_truncated(KEY, 0, np.eye(2), lower, 1, **options)
