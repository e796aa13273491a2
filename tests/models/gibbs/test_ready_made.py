"""Joint-distribution tests (Geweke 2004): sweeps must preserve the distribution of (theta, y)."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax.engine.chains import run_chain
from bayesjax.samplers.gibbs import GibbsState

X = np.array([[1, -1.0], [1, 0.5], [1, 2.0], [1, 0.0]])
MEAN, COV = np.array([0.3, -0.5]), np.array([[1.0, 0.4], [0.4, 0.8]])
PRIOR = bj.sun.normal(MEAN, cov=COV)


def simulate_regression(generator, size, has_variance=True):
    params = {"beta": generator.multivariate_normal(MEAN, COV, size)}
    if has_variance:
        params["variance"] = 3 / generator.gamma(4, size=size)
    sd = np.sqrt(params.get("variance", np.ones(size)))
    return params, params["beta"] @ X.T + sd[:, None] * generator.normal(size=(size, 4))


def simulate_linear(generator, size):
    params, y = simulate_regression(generator, size)
    return params, y, lambda y: bj.gibbs.linear(X, y, prior=PRIOR, variance_prior=(4, 3))


def simulate_probit(generator, size):
    params, z = simulate_regression(generator, size, has_variance=False)
    return params, 1.0 * (z > 0), lambda y: bj.gibbs.probit(X, y, prior=PRIOR)


def simulate_tobit(generator, size):
    # Keeping the data sets with two censored rows gives one shape, and conditions only on y.
    params, z = simulate_regression(generator, 10 * size)
    rows = np.flatnonzero(np.sum(z < 0.4, 1) == 2)[:size]
    # A tobit sampler needs a concrete y, so it cannot be built under vmap.
    samplers = [
        bj.gibbs.tobit(X, y, prior=PRIOR, variance_prior=(4, 3), lower=0.4) for y in np.maximum(z[rows], 0.4)
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *samplers)
    return {name: value[rows] for name, value in params.items()}, stacked, lambda sampler: sampler


def simulate_mixture(generator, size, equal_variance=False):
    means, weights = generator.normal(1, 2, (size, 3)), generator.dirichlet([1.5] * 3, size)
    variances = 3 / generator.gamma(4, size=(size,) if equal_variance else (size, 3))
    labels = np.sum(generator.random((size, 5, 1)) > weights.cumsum(1)[:, None, :2], 2)
    sds = np.sqrt(variances).reshape(size, -1) * np.ones(3)
    y = generator.normal(np.take_along_axis(means, labels, 1), np.take_along_axis(sds, labels, 1))
    priors = {"mean_prior": (1, 2), "variance_prior": (4, 3), "concentration": 1.5}
    params = {"means": means, "variances": variances, "weights": weights}
    return params, y, lambda y: bj.gibbs.mixture(y, 3, **priors, equal_variance=equal_variance)


def simulate_equal_variance_mixture(generator, size):
    return simulate_mixture(generator, size, equal_variance=True)


def compute_statistics(model, params):
    values = jnp.concatenate([jnp.ravel(value) for value in params.values()])
    return jnp.concatenate([values, jnp.log(values**2), model.log_likelihood(params, model.data)[None]])


@pytest.mark.parametrize(
    ("simulate", "size"),
    [(simulate_linear, 3000), (simulate_probit, 3000), (simulate_tobit, 300), (simulate_mixture, 3000)],
)
def test_sweeps_preserve_joint_distribution(simulate, size):
    params, data, build_sampler = simulate(np.random.default_rng(0), size)

    def compare_statistics(key, params, data):
        sampler = build_sampler(data)
        state, _ = run_chain(key, sampler.step, GibbsState(params, {}), 5)
        return compute_statistics(sampler.model, params), compute_statistics(sampler.model, state.params)

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), size)
        before, after = map(np.asarray, jax.jit(jax.vmap(compare_statistics))(keys, params, data))
    assert np.all(before != after)
    assert stats.ttest_rel(before, after).pvalue.min() > 1e-4


def test_frames_lists_and_booleans_give_the_same_sampler():
    expected = bj.gibbs.probit(2 * X, np.array([0.0, 1, 1, 0]), prior=bj.sun.normal(0.0, 2.0))
    actual = bj.gibbs.probit(pd.DataFrame(2 * X).astype("int8"), [False, True, True, False], prior=(0, 2))
    jax.tree.map(np.testing.assert_array_equal, expected, actual)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bj.gibbs.probit(X, [0, 1, 2, 1], prior=(0, 1)), "only 0 and 1"),
        (lambda: bj.gibbs.probit(X, [0, 1, 1], prior=(0, 1)), "4 rows but y has 3"),
        (lambda: bj.gibbs.probit(X, [0, 1, np.nan, 1], prior=(0, 1)), "y has NaN"),
        (lambda: bj.gibbs.probit(X, [0, 1, 1, 1], prior=(0, -1)), "must be positive"),
        (lambda: bj.gibbs.probit(X, [0, 1, 1, 1], prior=(0, [1, 1, 1])), "3 coefficients"),
        (
            lambda: bj.gibbs.probit(X, [0, 1, 1, 1], prior=bj.sun.probit(X, [0, 1, 1, 1], prior=PRIOR)),
            "must be normal",
        ),
        (lambda: bj.gibbs.probit(np.ones((1, 3000)), [1], prior=(0, 1)), "at most 2048"),
        (lambda: bj.gibbs.linear(X, X[:, 1], prior=(0, 1)), "either sigma or variance_prior"),
        (lambda: bj.gibbs.tobit(X, X[:, 1], prior=(0, 1), sigma=1), "at least lower"),
        (lambda: bj.gibbs.mixture(X[:, 1], 11), "at most 10"),
        (lambda: bj.gibbs.mixture(X[:, 0], 2), "two distinct values"),
    ],
)
def test_ready_made_samplers_reject_invalid_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
