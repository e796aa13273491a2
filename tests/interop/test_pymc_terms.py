import math

import jax
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import stats

import bayesjax as bj
from bayesjax.core.observations import find_difference
from bayesjax.interop.order_probability import compute_log_order_probability
from bayesjax.numerics.precision import full_precision

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

ORDERED = pm.distributions.transforms.ordered
ADJACENCY = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
Y = np.array([0.3, 0.8, -0.5])


def build_model(declare_variables, *arguments, **options):
    with pm.Model(coords={"pair": ["a", "b"]}) as model:
        declare_variables(*arguments)
    return bj.from_pymc(model, **options)


def observe_normal(y):
    pm.Normal("y", pm.Normal("mean"), observed=y)


@pytest.mark.parametrize(
    ("declare_variables", "expected"),
    [
        (lambda: pm.CAR("x", np.zeros(3), ADJACENCY, 0.6, 2.0), 0.0),
        (lambda: pm.ICAR("x", ADJACENCY, sigma=2.0, zero_sum_stdev=0.5), 0.0),
        (lambda: pm.ZeroSumNormal("x", shape=3, transform=ORDERED), 0.0),
        (lambda: pm.Dirichlet("x", np.full(3, 2.0), transform=ORDERED), 0.0),
        (lambda: pm.Gamma("x", [3.0, 2.0], 1.0, transform=ORDERED), 0.0),
        (lambda: pm.Interpolated("x", np.arange(3.0), np.array([1.0, 2.0, 0.0])), 0.0),
        (lambda: pmd.HalfNormal("1|g_sigma", dims=("pair",)), 0.0),
        (
            lambda: pm.MvNormal("y", pm.Normal("int") * np.ones(3), np.eye(3), observed=[0.3, np.nan, 0.5]),
            stats.multivariate_normal([0, 0], np.eye(2) + 1).logpdf([0.3, 0.5]),
        ),
        (
            lambda: pm.Poisson("y", pm.Exponential("rate", 1.0), observed=np.ma.masked_equal([2, -1], -1)),
            np.log(1 / 8),
        ),
    ],
)
def test_density_integrates_to_the_evidence(declare_variables, expected, integrate_density):
    model = build_model(declare_variables)
    assert model.prior_is_normalized
    assert integrate_density(model) == pytest.approx(expected, abs=1e-4)


def test_ordered_prior_has_mass_one_for_any_data(integrate_density):
    model = build_model(lambda: pm.Normal("x", pm.Data("means", np.zeros(2)), transform=ORDERED))
    assert integrate_density(model.with_data({"means": np.array([1.0, -1.0])})) == pytest.approx(0, abs=1e-4)


def test_ordered_prior_with_latent_arguments_is_normalized_numerically(integrate_density):
    model = build_model(lambda: pm.Normal("x", [0, pm.Normal("mean")], transform=ORDERED))
    assert model.normalize_prior and not model.prior_is_normalized
    assert integrate_density(model) == pytest.approx(np.log(0.5), abs=1e-4)


def test_order_probability_matches_closed_forms():
    def compute_for_normals(means, sds):
        return compute_log_order_probability(lambda x: jax.scipy.stats.norm.logpdf(x, means, sds), means)

    means, sds = np.array([[10.0, 0.0], [170.0, 171.0]]), np.array([[1.0, 1.0], [0.01, 10.0]])
    with full_precision(float64=True):
        value, gradient = jax.jit(jax.value_and_grad(compute_for_normals))(means, sds)
        exchangeable = jax.jit(compute_for_normals)(np.zeros(10), 1.0)
    scores = np.diff(means)[:, 0] / np.hypot(*sds.T)
    assert value == pytest.approx(stats.norm.logcdf(scores).sum(), abs=1e-4)
    expected_gradient = stats.norm.pdf(scores) / stats.norm.cdf(scores) / np.hypot(*sds.T)
    np.testing.assert_allclose(np.asarray(gradient)[:, 1], expected_gradient, rtol=1e-3)
    assert exchangeable == pytest.approx(-math.lgamma(11), abs=1e-3)


@pytest.mark.parametrize(
    "declare_variables",
    [
        lambda: pm.Normal("x", 0, pm.Normal("scale", 1, 1)),
        lambda: pm.Censored("x", pm.Normal.dist(), 0, None),
        lambda: pm.CustomDist("x", logp=lambda value: -(value**2)),
        lambda: pm.Potential("positive", pm.math.switch(pm.Normal("x") > 0, 0, -np.inf)),
    ],
)
def test_prior_that_may_lose_mass_is_not_marked_normalized(declare_variables):
    assert not build_model(declare_variables).prior_is_normalized


def regress_on_centered_data(y):
    x = pm.Data("x", 2 * y, dims="row")
    pm.Normal("y", pm.Normal("slope") * (x - x.mean()), observed=pm.Data("values", y, dims="row"), dims="row")


def observe_censored(y):
    pm.Censored("y", pm.Normal.dist(pm.Normal("mean")), None, 0.8, observed=y)


@pytest.mark.parametrize("declare_variables", [observe_normal, regress_on_centered_data, observe_censored])
def test_with_data_of_another_length_equals_a_new_conversion(declare_variables):
    expected, point = build_model(declare_variables, np.linspace(-1, 0.8, 5)), np.array([0.7])
    model = build_model(declare_variables, Y).with_data(expected.data)
    assert model.log_density(point) == pytest.approx(float(expected.log_density(point)), rel=1e-6)
    assert model.observations.count == expected.observations.count == 5
    assert find_difference(model.observations, expected.observations) is None


def test_with_data_rejects_a_length_that_resizes_a_parameter():
    model = build_model(lambda: pm.Normal("effect", pm.Data("means", Y)))
    with pytest.raises(ValueError, match=r"\['means'\] change the shapes"):
        model.with_data({"means": Y[:1]}).log_density(np.zeros(3))


def test_zero_sum_normal_is_finite_in_float32():
    points = np.random.default_rng(0).normal(size=(100, 3)).astype("float32")
    assert np.isfinite(
        jax.vmap(build_model(lambda: pm.ZeroSumNormal("x", shape=4)).log_density)(points)
    ).all()


@pytest.mark.parametrize(
    ("declare_variables", "message"),
    [
        (lambda: pm.Normal("y", pm.Normal("b") * Y, observed=Y[:, None]), r"'y' has shape \(3, 1\)"),
        (
            lambda: pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=[1, 2, 3]),
            "'y' has the value 3",
        ),
        (lambda: pm.Gamma("y", 2, pm.HalfNormal("rate"), observed=Y), "'y' has the value -0.5"),
        (lambda: pm.ICAR("x", np.kron(np.eye(2), [[0, 1], [1, 0]])), "'x' is improper.*2 connected"),
    ],
)
def test_invalid_variables_raise_with_their_name(declare_variables, message):
    with pytest.raises(ValueError, match=message):
        build_model(declare_variables)


def test_observations_record_the_measure_and_are_none_with_a_potential():
    normal = build_model(observe_normal, Y).observations
    assert find_difference(normal, bj.regression("y ~ 1", {"y": Y}).observations) is None
    assert "probability mass to 0 and to 1" in find_difference(
        normal, build_model(observe_censored, Y).observations
    )
    assert (
        build_model(lambda: (observe_normal(Y), pm.Potential("jacobian", pm.math.constant(2.0)))).observations
        is None
    )


def test_frozen_data_is_fixed():
    with pm.Model() as model:
        observe_normal(pm.Data("values", Y))
    log_density = bj.from_pymc(freeze_dims_and_data(model)).log_density(np.zeros(1))
    assert log_density == pytest.approx(stats.norm.logpdf([0, *Y]).sum(), rel=1e-6)


def test_restricting_potential_is_rejected_with_its_mass():
    def declare_variables():
        pm.Potential("positive", pm.math.switch(pm.Normal("x") > 1, 0, -np.inf))

    with pytest.raises(ValueError, match=r"mass is 0\.15"):
        bj.evidence(jax.random.key(0), build_model(declare_variables))
    assert build_model(declare_variables, normalize_prior=True).normalize_prior
