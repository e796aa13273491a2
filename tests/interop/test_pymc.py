import os

import jax
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax.numerics.precision import full_precision
from benchmarks import hard_problems, pymc_problems
from benchmarks.problems import log_integral

KEY = jax.random.key(0)
ORDERED = pm.distributions.transforms.ordered


def test_density_equals_reference_model_in_both_precisions():
    reference = hard_problems.eight_schools(True).model
    converted, point = (
        bj.from_pymc(pymc_problems.eight_schools(*reference.data, True)),
        np.linspace(-1, 2, 10),
    )
    assert converted.log_density(point) == pytest.approx(float(reference.log_density(point)), rel=1e-6)
    with full_precision(float64=True):
        assert converted.log_density(point) == pytest.approx(float(reference.log_density(point)), rel=1e-9)
    assert list(converted.data) == ["y"] and converted.labels.entries("theta", (8,))[1] == "theta[B]"


@pytest.mark.parametrize("means", [[1.0, 1.0], [1.0, 0.0], [0.5, 0.5, 0.5]])
def test_ordered_prior_is_renormalized(means):
    with pm.Model() as model:
        pm.Normal("x", means, 1, transform=ORDERED, initval=np.arange(len(means)))
    axes = [np.arange(-6, 7, 0.4)] + [np.arange(-14, 3, 0.2)] * (len(means) - 1)
    with full_precision(float64=True):
        density = jax.jit(bj.from_pymc(model).log_densities)
        log_mass = log_integral(
            lambda *grid: np.asarray(density(np.stack(np.broadcast_arrays(*grid), -1))), *axes
        )
    assert log_mass == pytest.approx(0, abs=1e-4)


def test_invalid_parameters_have_zero_density_and_data_may_set_a_shape():
    with pm.Model() as model:
        probability = pm.Normal("probability", shape=(pm.Data("size", np.int32(2)),))
        pm.Bernoulli("y", probability, observed=[1, 1])
    converted = bj.from_pymc(model)
    assert converted.log_density(np.array([0.5, 1.5])) == -np.inf
    assert converted.log_density(np.full(2, 0.5)) == pytest.approx(2 * (stats.norm.logpdf(0.5) + np.log(0.5)))


@pytest.mark.parametrize(
    ("declare_variables", "message"),
    [
        (lambda: pm.Poisson("k", 3.0), r"discrete latent variables \['k'\]"),
        (lambda: pm.Flat("x"), "'x' is improper"),
        (lambda: pm.Normal("x", transform=pm.distributions.transforms.log), "truncates its prior"),
        (
            lambda: pm.Uniform("x", 0, 2, default_transform=pm.distributions.transforms.Interval(0, 1)),
            "truncates",
        ),
        (lambda: None, "no free variables"),
    ],
)
def test_unsupported_variable_raises_with_its_name(declare_variables, message):
    with pm.Model() as model:
        declare_variables()
    with pytest.raises(ValueError, match=message):
        bj.evidence(KEY, bj.from_pymc(model))


def test_conversion_keeps_process_settings():
    """Any conversion in this process has imported PyTensor's JAX backend, which enables float64."""
    flags = os.environ.get("XLA_FLAGS")
    with pm.Model() as model:
        pm.Normal("x")
    bj.from_pymc(model)
    assert not jax.enable_x64.get_global()
    assert os.environ.get("XLA_FLAGS") == flags and jax.device_count("cpu") == 1


def test_lkj_prior_is_normalized(integrate_density):
    with pm.Model() as model:
        pm.LKJCholeskyCov("root", n=2, eta=3.0, sd_dist=pm.LogNormal.dist(0, 0.5))
    converted = bj.from_pymc(model)
    assert converted.prior_is_normalized and integrate_density(converted) == pytest.approx(0, abs=1e-4)


def test_dependent_support_keeps_prior_mass_and_potential_is_likelihood(integrate_density):
    with pm.Model() as model:
        pm.Uniform("x", 0, pm.TruncatedNormal("upper", 0, 1, lower=1, upper=3))
        pm.Potential("shift", pm.Data("amount", 2.0))
    converted = bj.from_pymc(model)
    assert converted.prior_is_normalized and integrate_density(converted) == pytest.approx(2, abs=1e-4)
