import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import bayesjax as bj
from bayesjax.core import prior_scan
from bayesjax.core.prior_program import remove_likelihood
from bayesjax.core.prior_scan import check_model, check_prior, compute_prior_mass
from bayesjax.estimators.gradient_rule import compute_gradient_term
from bayesjax.numerics.precision import full_precision
from benchmarks.prior_problems import BUILDERS, RING, build_model

KEY = jax.random.key(0)
normal = norm.logpdf
RING_LAPLACIAN = 2 * np.eye(12) - RING


def run_check(model):
    with full_precision(float64=True):
        check_model(KEY, model)
        return compute_prior_mass(model).log_mass


@pytest.mark.parametrize(
    ("name", "max_error"),
    [
        ("Gamma(0.001, 0.001)", 0.005),
        ("hierarchy, uniform sd", 0.005),
        ("hidden spike", 0.005),
        ("excluded quadrant", 0.1),
    ],
)
def test_normalized_prior_is_accepted_with_bounds_around_one(name, max_error):
    log_mass = run_check(BUILDERS[name]())
    assert -0.7 < log_mass.lower < 0 < log_mass.upper
    assert log_mass.upper - log_mass.value <= max_error


@pytest.mark.parametrize(
    ("log_prior", "params", "expected_mass"),
    [
        (lambda x: [normal(x)], {"x": bj.positive()}, 0.5),
        (lambda x: [normal(x)], {"x": bj.ordered(3)}, 1 / 6),
    ],
)
def test_unnormalized_prior_raises_with_its_mass(log_prior, params, expected_mass):
    with pytest.raises(ValueError, match="not normalized") as error:
        bj.evidence(KEY, build_model(log_prior, **params))
    log_mass, stderr = map(float, re.search(r"log mass (\S+) \+- (\S+)\)", str(error.value)).groups())
    assert stderr <= 0.01
    assert abs(log_mass - np.log(expected_mass)) < 4 * stderr + 1e-4


@pytest.mark.parametrize(
    ("log_prior", "params"),
    [
        (lambda x: [-jnp.log1p(-x)], {"x": bj.interval(0, 1)}),
        (lambda x: [-x @ RING_LAPLACIAN @ x], {"x": bj.real(12)}),
    ],
)
def test_undeclared_improper_prior_raises(log_prior, params):
    # Rounding decides whether a null direction is confirmed, or only a mass far above 1.
    with pytest.raises(ValueError, match=r"prior of 'x' is improper|mass is at least .* may be improper"):
        run_check(build_model(log_prior, **params))


def compute_jeffreys_prior(params, constant):
    sd = params["sd"]
    return -jnp.log(sd) + normal(params["slope"], 0, sd) + constant


def test_declared_improper_prior_checks_the_other_parameters():
    params = {"sd": bj.positive(), "slope": bj.positive()}
    model = bj.Model(params, compute_jeffreys_prior, lambda p, _: 0.0, np.log(2), improper="sd")
    assert abs(run_check(model).value) < 1e-3
    with pytest.raises(ValueError, match=r"given 'sd', is not normalized: its mass is 0\.5"):
        run_check(model.with_data(0.0))


def compute_truncated_prior(params, data):
    return normal(params["x"], data["mean"])


def compute_likelihood(params, data):
    return normal(data["y"], params["x"])


def compute_expected_log_z(mean, y):
    return (
        stats.norm.logpdf(y, mean, np.sqrt(2))
        + special.log_ndtr((mean + y) / np.sqrt(2))
        - special.log_ndtr(mean)
    )


TRUNCATED = bj.Model(
    {"x": bj.positive()},
    compute_truncated_prior,
    compute_likelihood,
    {"mean": 0.0, "y": 0.5},
    lambda key, data: {"x": data["mean"] + jax.random.truncated_normal(key, -data["mean"], np.inf)},
)
NORMALIZED = dataclasses.replace(TRUNCATED, normalize_prior=True)


def test_check_runs_again_only_when_the_prior_changes(monkeypatch):
    calls, estimate = [], prior_scan.estimate_prior_mass
    monkeypatch.setattr(prior_scan, "estimate_prior_mass", lambda *args: calls.append(1) or estimate(*args))
    for y in (0.1, 0.2):
        run_check(TRUNCATED.with_data({"mean": 7.5, "y": y}))
    assert len(calls) == 1
    with pytest.raises(ValueError, match=r"mass is 0\.841"):
        run_check(TRUNCATED.with_data({"mean": 1.0, "y": 0.2}))


def test_check_in_trace_marks_concrete_and_traced_priors():
    def is_invalid(mean, y):
        return check_prior(TRUNCATED.with_data({"mean": mean, "y": y})).improper.any()

    assert jax.jit(lambda y: is_invalid(0.0, y))(0.5)
    assert not jax.jit(lambda y: is_invalid(7.0, y))(0.5)
    assert jax.jit(jax.vmap(is_invalid, (0, None)))(np.array([0, 1.5, 7]), 0.5).tolist() == [
        True,
        True,
        False,
    ]


def test_check_without_unit_mass_accepts_only_a_finite_mass():
    with full_precision(float64=True):
        assert not check_model(KEY, TRUNCATED, requires_unit_mass=False).improper.any()
        with pytest.raises(ValueError, match="prior of 'x' is improper"):
            check_model(KEY, build_model(lambda x: [0.0], x=bj.real()), requires_unit_mass=False)


def test_normalize_prior_divides_by_the_mass_once(assert_right):
    assert_right(bj.prior_monte_carlo(KEY, NORMALIZED), compute_expected_log_z(0.0, 0.5))


def test_gradient_of_log_mass_is_the_mean_score_of_the_prior():
    draws = stats.truncnorm.ppf((np.arange(1024) + 0.5) / 1024, -0.3, np.inf, 0.3)

    def compute_term(mean):
        prior = remove_likelihood(NORMALIZED.with_data({"mean": mean, "y": 0.5}))
        return compute_gradient_term(prior, np.log(draws)[:, None], np.zeros(len(draws)))

    # The midpoint rule in the quantile has an error of about 1 / len(draws).
    assert abs(jax.jit(jax.grad(compute_term))(0.3) - stats.norm.pdf(0.3) / stats.norm.cdf(0.3)) < 1 / len(
        draws
    )


def test_from_priors_checks_a_distribution_of_unknown_mass():
    prior = dist.ImproperUniform(dist.constraints.interval(0.0, 10.0), (), ())
    with pytest.raises(ValueError, match="mass is 10 "):
        run_check(bj.Model.from_priors({"x": prior}, lambda p, _: 0.0))
