import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln, softmax

import bayesjax as bj
from bayesjax.models import mixture_kernel

KEY = jax.random.key(0)
K_PRIOR = np.array([0.1, 0.4, 0.2, 0.3])


def compute_exact_posterior(y, concentration):
    """Sum over allocations, with quadrature over each precision and their shared rate."""
    grid, step = np.linspace(-14, 12, 300, retstep=True)
    rates, precisions = np.exp(grid), np.exp(grid)
    given_rate = stats.gamma.pdf(precisions, 2, scale=1 / rates[:, None]) * precisions * step
    by_subset = {(): np.ones(len(grid))}
    for size in range(1, len(y) + 1):
        for subset in itertools.combinations(range(len(y)), size):
            values = y[list(subset)]
            within_density = (precisions / (2 * np.pi)) ** ((size - 1) / 2) * np.exp(
                -precisions * size * values.var() / 2
            )
            mean_density = stats.norm.pdf(values.mean(), 0, np.sqrt(9 + 1 / (size * precisions))) / np.sqrt(
                size
            )
            by_subset[subset] = (
                given_rate
                @ (within_density * mean_density)
                * np.exp(gammaln(concentration + size) - gammaln(concentration))
            )
    rate_weights, log_evidences = stats.gamma.pdf(rates, 2, scale=1 / 4) * rates * step, []
    for k in range(1, 5):
        total = 0
        for labels in itertools.product(range(k), repeat=len(y)):
            subsets = (tuple(i for i, label in enumerate(labels) if label == j) for j in range(k))
            total += math.prod(by_subset[subset] for subset in subsets)
        log_constant = gammaln(k * concentration) - gammaln(k * concentration + len(y))
        log_evidences.append(np.log(total @ rate_weights) + log_constant)
    return softmax(np.log(K_PRIOR) + log_evidences)


def assert_probabilities_match(result, expected):
    assert result.status is bj.Status.OK
    for k, probability in enumerate(expected, 1):
        assert abs(result.probability[k] - probability) < 4 * result.stderr[k] + 1e-9


def test_posterior_matches_sum_over_allocations(tol=0.01):
    y = np.array([-2.0, -1.7, 0.3, 1.5, 1.6, 2.4])
    result = bj.mixture.gaussian(
        KEY,
        y,
        max_components=4,
        k_prior=K_PRIOR,
        centre=0,
        spread=3,
        concentration=0.7,
        rate_prior=(2, 4),
        tol=tol,
    )
    assert_probabilities_match(result, compute_exact_posterior(y, 0.7))
    draws = result.draws[3]
    assert np.allclose(draws["weights"].sum(-1), 1) and np.all(np.diff(draws["means"]) > 0)
    grid, step = np.linspace(-25, 25, 500, retstep=True)
    assert np.exp(result.predict(KEY, num_draws=1000).log_density(grid)).sum() * step == pytest.approx(
        1, abs=0.002
    )


def test_split_merge_move_preserves_joint_distribution(size=2000):
    generator = np.random.default_rng(0)
    is_active = np.arange(4) <= generator.choice(4, (size, 1), p=K_PRIOR)
    weights, rate = generator.gamma(0.7, size=(size, 4)) * is_active, generator.gamma(2, 1 / 4, size)
    weights /= weights.sum(1, keepdims=True)
    state = mixture_kernel.State(
        is_active,
        weights,
        generator.normal(size=(size, 4)),
        generator.gamma(2, 1 / rate[:, None], (size, 4)),
        rate,
    )
    labels = np.sum(generator.random((size, 3, 1)) > weights.cumsum(1)[:, None], -1)
    y = generator.normal(
        np.take_along_axis(state.means, labels, 1), np.take_along_axis(state.precisions, labels, 1) ** -0.5
    )

    def sample_final_size(uniforms, y, state):
        problem = mixture_kernel.Problem(y, 0.7, 2.0, 2.0, 4.0, jnp.log(K_PRIOR), None)

        def apply_move(state, uniforms):
            return mixture_kernel._split_or_merge(problem, state, 4, uniforms)

        final, _ = jax.lax.scan(apply_move, state, uniforms)
        return final.is_active.sum()

    with jax.enable_x64(True):
        sizes = np.asarray(jax.jit(jax.vmap(sample_final_size))(generator.random((size, 30, 10)), y, state))
    assert np.mean(sizes != is_active.sum(1)) > 0.3
    assert stats.chisquare(np.bincount(sizes - 1), K_PRIOR * size).pvalue > 1e-4


def test_improper_posterior_from_repeated_values_raises():
    with pytest.raises(ValueError, match="repeated values"):
        bj.mixture.gaussian(KEY, [0, 0, 0, 1, 1, 1], max_components=4)


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        ([1.0, np.inf], {}, "infinite"),
        ([1.0, 1.0], {}, "two distinct"),
        ([[1.0, 2.0]], {}, "1 axes"),
        ([1.0, 2.0], {"max_components": 2, "k_prior": [1, -1]}, "k_prior needs a positive"),
        ([1.0, 2.0], {"max_components": 1000}, "at most 200"),
    ],
)
def test_invalid_argument_raises(y, settings, message):
    with pytest.raises(ValueError, match=message):
        bj.mixture.gaussian(KEY, y, **settings)
