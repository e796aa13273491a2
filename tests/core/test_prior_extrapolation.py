import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms

import bayesjax as bj
from bayesjax.core.prior_extrapolation import compute_free_log_prior
from benchmarks.prior_problems import build_model

POWER = 0.01
FREE_VALUES = np.array([-3000.0, -800, -60, -3, 0.5, 9, 45, 900])


def compute_beta_kernel(u):
    return -POWER * (np.logaddexp(0, u) + np.logaddexp(0, -u))


POWER_LAWS = [
    (bj.interval(5, 6), lambda x: [x - 5, 6 - x], compute_beta_kernel),
    (bj.interval(1, np.inf), lambda x: [x - 1], lambda u: POWER * u),
    (bj.interval(0, 1), lambda x: [x, 1 - x], compute_beta_kernel),
    (bj.simplex(2), lambda x: [x], compute_beta_kernel),
    (bj.Support.of(transforms.SigmoidTransform()), lambda x: [x, 1 - x], compute_beta_kernel),
    (bj.positive(), lambda x: [x], lambda u: POWER * u),
]


@pytest.mark.parametrize(
    ("support", "distances", "compute_expected", "float64"), [(*POWER_LAWS[0], True), (*POWER_LAWS[1], False)]
)
def test_power_law_is_exact_beyond_representable_values(support, distances, compute_expected, float64):
    model = build_model(lambda x: [(POWER - 1) * jnp.log(part) for part in distances(x)], x=support)
    with jax.enable_x64(float64):
        values = jax.jit(jax.vmap(lambda u: compute_free_log_prior(model, u)))(FREE_VALUES[:, None])
    np.testing.assert_allclose(values, compute_expected(FREE_VALUES), rtol=1e-6 if float64 else 0.02)


def test_constrained_values_stay_strictly_inside_the_bounds():
    with jax.enable_x64(True):
        values = np.asarray(
            jax.jit(jax.vmap(lambda u: bj.interval(5, 6).constrain(u, {}, None)[0]))(FREE_VALUES)
        )
        assert 5 < values.min() < 5 + 1e-14
        assert 6 - 1e-14 < values.max() < 6


def test_simplex_round_trip_keeps_digits_near_a_corner():
    support, value = bj.simplex(3), np.array([1.0, 1e-30, 1e-25])
    with jax.enable_x64(True):
        free = jax.jit(lambda value: support.unconstrain(value, {}, None))(value)
    np.testing.assert_allclose(free, np.log([2 / (1e-25 + 1e-30), 1e-5]))


def test_prior_proposal_draws_the_tail_beyond_representable_values():
    model = bj.Model.from_priors({"p": dist.Beta(POWER, POWER)}, lambda params, data: 0.0)
    noise = np.random.default_rng(0).normal(size=(4000, 2))
    with jax.enable_x64(True):
        points = jax.jit(jax.vmap(bj.variational.Prior(model).transform))(noise)[0]
    # In its tails the logit has a Laplace density with rate POWER.
    expected = np.exp(-POWER * 100) / 2
    assert abs(np.mean(np.asarray(points) > 100) - expected) < 4 * np.sqrt(expected / len(noise))
