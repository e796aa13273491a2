import jax
import numpy as np
import pytest
from scipy.special import gammaln, logsumexp, softmax
from scipy.stats import binom

import bayesjax as bj

KEY = jax.random.key(0)
K_PRIOR = np.array([0.3, 0.1, 0.2, 0.15, 0.25])


def compute_exact_posterior(times, shape, rate, breaks):
    """A forward recursion over the midpoints of cells on (0, 1) that contain no event."""
    edges = np.unique(np.r_[breaks, times])
    nodes = np.r_[0, (edges[1:] + edges[:-1]) / 2, 1]
    lengths, before = np.maximum(nodes - nodes[:, None], 1e-300), np.searchsorted(np.sort(times), nodes)
    counts = shape + np.abs(before - before[:, None])
    log_segment = (
        np.log(lengths)
        + shape * np.log(rate)
        - gammaln(shape)
        + gammaln(counts)
        - counts * np.log(rate + lengths)
    )
    log_forward, log_evidences = log_segment[0], []
    for k in range(5):
        log_evidences.append(log_forward[-1] + gammaln(2 * k + 2))
        log_forward = logsumexp((log_forward[1:-1] + np.log(np.diff(edges)))[:, None] + log_segment[1:-1], 0)
    return softmax(np.log(K_PRIOR) + log_evidences)


def assert_probabilities_match(result, expected):
    assert result.status is bj.Status.OK
    for k, probability in enumerate(expected):
        assert abs(result.probability[k] - probability) < 4 * result.stderr[k] + 2e-4


@pytest.fixture(scope="module")
def burst():
    """Times on (0, 1) with a short burst and one harmless tie, and their posterior on the window (0, 10)."""
    generator = np.random.default_rng(0)
    times = np.r_[generator.random(30), 0.6 + 0.02 * generator.random(10)]
    times[1] = times[0]
    settings = {"rate_prior": (0.5, 0.04), "max_changes": 4, "k_prior": K_PRIOR, "tol": 0.01}
    return times, bj.change_points.poisson(KEY, 10 * times, (0, 10), **settings)


def test_posterior_matches_quadrature(burst):
    times, result = burst
    breaks = np.r_[np.linspace(0, 1, 400), np.linspace(0.58, 0.64, 200)]
    assert_probabilities_match(result, compute_exact_posterior(times, 0.5, 0.004, breaks))


def test_predicted_counts_equal_integrated_rate(burst):
    _, result = burst
    rate = result.rate(KEY, np.linspace(0.005, 9.995, 1000), num_draws=1000)
    counts = result.predict(KEY, [0, 4, 10, 11], num_draws=1000)
    np.testing.assert_allclose(
        counts.mean,
        [rate.value[:400].sum() / 100, rate.value[400:].sum() / 100, rate.value[-1]],
        rtol=0.02,
        equal_nan=False,
    )
    # Each of the k + 1 <= 5 segments adds at most the prior's shape, 0.5, to the 40 events.
    assert counts.mean[:2].sum() == pytest.approx(40, abs=2.5)


@pytest.mark.parametrize(
    ("window", "settings", "message"),
    [
        ((0, 1), {}, "must lie in the window"),
        ((0, 2), {"resolution": 1}, "the interval from 2 ends after 2"),
        ((3, 0), {}, "a later end"),
        ((0, 3), {"rate_prior": (1, -1)}, "rate_prior must be positive"),
        ((0, 3), {"k_prior": [1, 1]}, "each k from 0 to 30"),
    ],
)
def test_invalid_argument_raises(window, settings, message):
    with pytest.raises(ValueError, match=message):
        bj.change_points.poisson(KEY, [1, 2], window, **settings)


def test_rounded_times_match_likelihood_of_interval_counts(tol=0.01):
    counts, shape, rate = np.array([9, 7, 12, 13, 15]), 2.0, 0.2

    def compute_log_marginal(count, length):
        return (
            shape * np.log(rate)
            - gammaln(shape)
            + gammaln(shape + count)
            - (shape + count) * np.log(rate + length)
        )

    # The events of the interval that holds the change fall before it with a binomial distribution.
    fractions, total, terms = (np.arange(200)[:, None] + 0.5) / 200, counts.sum(), []
    for index, count in enumerate(counts):
        position, split = index + fractions, np.arange(count + 1)
        before = counts[:index].sum() + split
        log_prior = np.log(6 * position * (5 - position) / 5**3 / 200)
        log_marginal = compute_log_marginal(before, position) + compute_log_marginal(
            total - before, 5 - position
        )
        terms.append(logsumexp(log_prior + binom.logpmf(split, count, fractions) + log_marginal))
    result = bj.change_points.poisson(
        KEY,
        np.repeat(np.arange(5), counts),
        (0, 5),
        resolution=1,
        rate_prior=(shape, rate),
        max_changes=1,
        k_prior=[1, 1],
        tol=tol,
    )
    assert_probabilities_match(result, softmax([compute_log_marginal(total, 5), logsumexp(terms)]))


def test_ties_that_change_the_posterior_raise():
    times = np.floor(np.random.default_rng(0).uniform(0, 10, 40)) + 0.5
    with pytest.raises(ValueError, match=r"times has ties \(30 of 40 .* suggest 1\)"):
        bj.change_points.poisson(KEY, times, (0, 10), max_changes=4, k_prior=K_PRIOR)
