"""Further cases of the tests of the prior's mass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.core import prior_gradients, prior_mass
from benchmarks.prior_problems import build_model, half_cauchy
from tests.core import test_prior_extrapolation as extrapolation_cases
from tests.core import test_prior_mass as cases
from tests.core.test_prior_mass import KEY, NORMALIZED, RING_LAPLACIAN, compute_expected_log_z, normal


@pytest.mark.parametrize(
    ("name", "max_error"),
    [
        ("Beta(0.01, 0.01)", 0.01),
        ("far and narrow", 0.005),
        ("Student t, 0.2 degrees", 0.005),
        ("Dirichlet, 30 entries", 0.005),
        ("hierarchy, Laplace effects", 0.005),
        ("hierarchy, 1,000 effects", 0.005),
        ("2,000 normals", 0.005),
        ("log-normal effects", 0.005),
        ("horseshoe", 0.005),
        ("autoregression", 0.005),
        ("ordered Cauchy", 0.005),
        ("far modes", 0.005),
        ("multivariate t", 0.1),
        ("hidden mode, 5 dimensions", np.inf),
    ],
)
def test_normalized_prior_is_accepted_with_bounds_around_one(name, max_error):
    cases.test_normalized_prior_is_accepted_with_bounds_around_one(name, max_error)


@pytest.mark.parametrize(
    ("log_prior", "params", "expected_mass"),
    [
        (lambda x: [0.0], {"x": bj.interval(-50, 50)}, 100),
        (lambda x: [normal(jnp.log(x))], {"x": bj.positive()}, np.exp(0.5)),
        (lambda x: [normal(x), jnp.where(x[0] < x[1], 0, -np.inf)], {"x": bj.real(2)}, 0.5),
        (
            lambda x: [-x @ (RING_LAPLACIAN + np.eye(12)) @ x / 2],
            {"x": bj.real(12)},
            (2 * np.pi) ** 6 / np.sqrt(np.linalg.det(RING_LAPLACIAN + np.eye(12))),
        ),
        (
            lambda mean, sd, x: [normal(mean), half_cauchy(sd) - np.log(2), normal(x, mean, sd)],
            {"mean": bj.real(), "sd": bj.positive(), "x": bj.real(100)},
            0.5,
        ),
    ],
)
def test_unnormalized_prior_raises_with_its_mass(log_prior, params, expected_mass):
    cases.test_unnormalized_prior_raises_with_its_mass(log_prior, params, expected_mass)


@pytest.mark.parametrize(
    ("log_prior", "params"),
    [
        (lambda x: [-jnp.log(x - 0.3)], {"x": bj.interval(0.3, 1.7)}),
        (lambda sd, x: [-sd, -jnp.abs(jnp.diff(x)) / sd], {"sd": bj.positive(), "x": bj.real(5)}),
        (lambda x: [normal(jnp.diff(x, 2)), normal(x.sum())], {"x": bj.real(12)}),
        (lambda x: [-jnp.log1p((x[0] + 0.3 * x[1]) ** 2)], {"x": bj.real(2)}),
    ],
)
def test_undeclared_improper_prior_raises(log_prior, params):
    cases.test_undeclared_improper_prior_raises(log_prior, params)


@pytest.mark.parametrize(
    "estimate",
    [bj.evidence, lambda key, model: bj.importance_sampling(key, model, bj.variational.Prior(model))],
)
def test_normalize_prior_divides_by_the_mass_once(estimate, assert_right):
    assert_right(estimate(KEY, NORMALIZED), compute_expected_log_z(0.0, 0.5))


def test_normalize_prior_gradient_includes_the_mass():
    def compute_log_z(mean):
        result = bj.evidence(KEY, NORMALIZED.with_data({"mean": mean, "y": 0.5}))
        return result.log_z, result.stderr

    with jax.enable_x64(True):
        (log_z, stderr), gradient = jax.value_and_grad(compute_log_z, has_aux=True)(0.3)
    log_z, stderr, gradient = map(float, (log_z, stderr, gradient))
    assert abs(log_z - compute_expected_log_z(0.3, 0.5)) < 4 * stderr < 0.04
    expected = (compute_expected_log_z(0.3001, 0.5) - compute_expected_log_z(0.2999, 0.5)) / 2e-4
    # The scores have standard deviations below 1, and each mean has at least 2,048 draws.
    assert abs(gradient - expected) < 4 / np.sqrt(2048)


@pytest.mark.parametrize("float64", [True, False])
@pytest.mark.parametrize("power_law", extrapolation_cases.POWER_LAWS)
def test_power_law_is_exact_beyond_representable_values(power_law, float64):
    extrapolation_cases.test_power_law_is_exact_beyond_representable_values(*power_law, float64)


@pytest.mark.parametrize(
    ("log_prior", "params"),
    [
        (lambda s, x: [normal(s, 0, 3), normal(x, 1, jnp.exp(s))], {"s": bj.real()}),
        (
            lambda mean, sd, x: [normal(mean, 0, 1e3), half_cauchy(sd, 5), normal(x, mean, sd)],
            {"mean": bj.real(), "sd": bj.positive()},
        ),
        (lambda sd, x: [half_cauchy(sd), normal(x)], {"sd": bj.positive()}),
    ],
)
def test_mass_of_large_hierarchy_needs_no_general_integration(log_prior, params, monkeypatch):
    monkeypatch.setattr(prior_mass, "_MAX_GENERAL_DIM", 0)
    log_mass = cases.run_check(build_model(log_prior, **params, x=bj.real(3000)))
    assert abs(log_mass.value) < 4 * log_mass.stderr < 0.005


def test_flat_mean_of_large_hierarchy_is_improper():
    model = build_model(lambda mean, x: [normal(x, mean)], mean=bj.real(), x=bj.real(3000))
    with pytest.raises(ValueError, match="prior of 'mean' is improper"):
        cases.run_check(model)


def test_mass_check_in_trace_applies_only_to_a_product(monkeypatch):
    monkeypatch.setattr(prior_gradients, "MAX_AXISWISE_DIM", 0)

    def compute_prior(params, correlation):
        return 1 + normal(params["x"], correlation * jnp.append(0, params["x"][:-1])).sum()

    model = bj.Model({"x": bj.real(20)}, compute_prior, lambda *_: 0.0, 0.0)
    assert prior_mass.detect_wrong_mass_in_trace(model, np.zeros(20), np.ones(20))
    assert not prior_mass.detect_wrong_mass_in_trace(model.with_data(0.8), np.zeros(20), np.ones(20))
