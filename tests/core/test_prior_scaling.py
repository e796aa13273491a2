"""The scan and the mass of large priors, which use gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import laplace, norm

import bayesjax as bj
from bayesjax.core import prior_gradients, prior_mass, prior_scan, prior_tables
from bayesjax.core.prior_program import PriorProgram
from bayesjax.numerics.precision import full_precision
from benchmarks.prior_problems import build_model

KEY = jax.random.key(0)
EFFECT_COUNT = 200
DATA = {
    "log_constant": 0.0,
    "correlation": 0.0,
    "laplace_weight": 0.0,
    "locations": np.zeros(EFFECT_COUNT),
    "weights": np.ones(EFFECT_COUNT),
    "lower_bounds": np.full(EFFECT_COUNT, -np.inf),
}
INDICES = np.arange(EFFECT_COUNT)


def compute_log_prior(params, data):
    x, scale = params["x"], params["scale"]
    means = data["locations"] + data["correlation"] * jnp.append(0, x[:-1])
    terms = (1 - data["laplace_weight"]) * norm.logpdf(x, means, scale)
    terms += data["laplace_weight"] * laplace.logpdf(x, means, scale)
    terms = jnp.where(x > data["lower_bounds"], terms, -np.inf)
    return data["log_constant"] + np.log(2) + norm.logpdf(scale) + terms @ data["weights"]


MODEL = bj.Model(
    {"scale": bj.positive(), "x": bj.real(EFFECT_COUNT)}, compute_log_prior, lambda *_: 0.0, DATA
)


def build_variant(**changes):
    return MODEL.with_data(DATA | changes)


@pytest.fixture(autouse=True)
def use_gradients_in_float64(monkeypatch):
    monkeypatch.setattr(prior_gradients, "MAX_AXISWISE_DIM", 0)
    with full_precision(float64=True):
        yield


def scan_axes_separately(monkeypatch, model, axes):
    """Return the scan with exact values along `axes`, and the scan from gradients."""
    original = prior_scan.tabulate_prior

    def tabulate_exactly(program, origin):
        table = original(program, origin)
        table.values[axes] = prior_tables._tabulate_on_host(program, origin, axes).values
        return table

    program = PriorProgram.from_model(model)
    scan = prior_scan._scan_axes(program).scan
    monkeypatch.setattr(prior_scan, "tabulate_prior", tabulate_exactly)
    return prior_scan._scan_axes(program).scan, scan


@pytest.mark.parametrize(
    "changes",
    [
        {"laplace_weight": 1.0},
        {"correlation": 0.8, "locations": 30.0 * np.cos(INDICES)},
        {"weights": np.where(INDICES == 77, 0.0, 1.0)},
    ],
    ids=["exchangeable", "series", "one flat"],
)
def test_grouped_scan_equals_scan_of_separate_axes(changes, monkeypatch):
    expected, scan = scan_axes_separately(monkeypatch, build_variant(**changes), np.arange(0, 201, 13))
    assert np.isfinite([expected.centre, expected.scale]).all()
    np.testing.assert_allclose(scan.scale, expected.scale, rtol=1e-6)
    np.testing.assert_allclose(scan.centre, expected.centre, atol=1e-6)
    np.testing.assert_array_equal(scan.improper[1:], changes.get("weights", DATA["weights"]) == 0)


def test_grouped_scan_finds_truncation_of_one_effect():
    scan = prior_scan.scan_prior(build_variant(lower_bounds=np.where(INDICES == 198, -1e-9, -np.inf)))
    assert scan.centre[199] > 0.1 * scan.scale[199] > 0
    assert abs(scan.centre[198]) < 1e-6


def test_scan_in_trace_equals_eager_scan():
    model = build_variant(correlation=0.8)
    expected, scan = prior_scan.scan_prior(model), jax.jit(prior_scan.scan_prior)(model)
    assert np.isfinite([expected.centre, expected.scale]).all()
    np.testing.assert_allclose([scan.centre, scan.scale], [expected.centre, expected.scale], atol=1e-6)
    assert not np.any(scan.improper)


@pytest.mark.parametrize("changes", [{"correlation": 0.8}, {"correlation": 0.8, "laplace_weight": 1.0}])
def test_selected_coordinates_of_a_series_are_not_adjacent(changes):
    is_member = prior_gradients.select_independent_coordinates(build_variant(**changes), np.ones(201, bool))
    assert is_member.sum() > EFFECT_COUNT / 4
    assert not is_member[0]
    assert not np.any(is_member[1:] & is_member[:-1])


@pytest.mark.parametrize("log_constant", [0.0, -0.7])
def test_mass_of_normal_effects_needs_no_general_integration(log_constant, monkeypatch):
    monkeypatch.setattr(prior_mass, "_MAX_GENERAL_DIM", 0)
    mass = prior_scan.compute_prior_mass(build_variant(log_constant=log_constant, locations=np.sin(INDICES)))
    assert abs(mass.log_mass.value - log_constant) < 4 * mass.log_mass.stderr < 0.005
    assert mass.is_rejected == (log_constant != 0)


@pytest.mark.parametrize(
    "changes",
    [{"laplace_weight": 0.5}, {"lower_bounds": np.full(EFFECT_COUNT, -5.0)}],
    ids=["shape", "bound"],
)
def test_large_prior_with_other_effects_raises(changes, monkeypatch):
    monkeypatch.setattr(prior_mass, "_MAX_GENERAL_DIM", 0)
    with pytest.raises(ValueError, match="only if its effects are independent and normal"):
        prior_scan.check_model(KEY, build_variant(**changes))


def test_dimension_above_maximum_raises():
    model = build_model(lambda x: [norm.logpdf(x)], x=bj.real(prior_scan.MAX_DIM + 1))
    with pytest.raises(ValueError, match=f"maximum is {prior_scan.MAX_DIM}"):
        prior_scan.check_model(KEY, model)
