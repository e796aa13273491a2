import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.scipy.stats import norm

import bayesjax as bj
from bayesjax.core.prior_scan import check_model
from bayesjax.numerics.precision import full_precision
from benchmarks.problems import unit_gaussian

KEY = jax.random.key(0)


def return_zero(params, data):
    return 0.0


def select_lower_triangle(offset):
    return lambda matrix: matrix[np.tril_indices(3, offset)]


@pytest.mark.parametrize(
    ("support", "free_entries"),
    [
        (bj.positive(2), jnp.ravel),
        (bj.interval([0, -1], 3), jnp.ravel),
        (bj.interval(-np.inf, 2, 2), jnp.ravel),
        (bj.ordered(3), jnp.ravel),
        (bj.simplex(4), lambda x: x[:-1]),
        (bj.correlation(3), select_lower_triangle(-1)),
        (bj.covariance(3), select_lower_triangle(0)),
    ],
)
def test_jacobians_match_autodiff_and_bijections_invert(support, free_entries):
    model = bj.Model({"x": support}, return_zero, return_zero)

    @jax.jit
    def compute_terms(point):
        jacobian = jax.jacfwd(lambda point: free_entries(model.constrain(point)["x"]))(point)
        return (
            model.log_density(point),
            jnp.linalg.slogdet(jacobian)[1],
            model.unconstrain(model.constrain(point)),
        )

    point = np.linspace(-0.7, 0.9, model.dim)
    log_density, log_determinant, round_trip = compute_terms(point)
    assert log_density == pytest.approx(float(log_determinant), abs=1e-4)
    np.testing.assert_allclose(round_trip, point, atol=1e-4)


@pytest.mark.parametrize(
    "prior",
    [
        dist.HalfNormal(2.0),
        dist.Dirichlet(np.array([2.0, 3.0])),
        dist.LKJ(2, 3.0),
        dist.TruncatedNormal(0.0, 1.0, low=-1.0, high=2.0),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_prior_has_mass_one_in_unconstrained_coordinates(prior):
    model, nodes = bj.Model.from_priors({"x": prior}, return_zero), np.linspace(-14, 14, 281)
    density = np.exp(jax.jit(bj.Model.log_densities)(model, nodes[:, None]))
    assert np.trapezoid(density, nodes) == pytest.approx(1, abs=1e-4)


def test_containers_and_narrow_dtypes_give_identical_data():
    X, y = np.random.default_rng(0).normal(size=(4, 2)), np.array([0, 1, 1, 0])
    model = bj.Model({"x": bj.real()}, return_zero, return_zero, (X, y))
    for data in (X.tolist(), y.tolist()), (pd.DataFrame(X), pd.Series(y)), (X, y.astype(np.uint8)):
        for actual, expected in zip(model.with_data(data).data, (X, y), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_from_log_density_flattens_a_pytree_position():
    def log_density(position):
        return position[0] + 10 * position[1]["a"][1]

    model = bj.Model.from_log_density(log_density, (900, {"a": [0.0, 0.0]}))
    assert model.log_density(np.array([1.0, 2.0, 3.0])) == pytest.approx(31)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bj.Model({"x": 3}, return_zero, return_zero), r"params\['x'\]"),
        (lambda: bj.Model({}, return_zero, return_zero), "params"),
        (lambda: bj.Model({"x": bj.real()}, None, return_zero), "log_prior"),
        (lambda: bj.Model({"x": bj.real()}, return_zero, return_zero, improper=("y",)), "improper"),
        (
            lambda: bj.Model({"x": bj.real()}, return_zero, return_zero, {"y": [1.0, np.nan]}),
            r"data\['y'\] has NaN",
        ),
        (lambda: bj.Model({"x": bj.real()}, return_zero, return_zero, [1.0, None]), "data has NaN"),
        (
            lambda: bj.Model({"x": bj.real()}, return_zero, return_zero, pd.Series([1, None], dtype="Int64")),
            "data",
        ),
        (lambda: bj.Model({"x": bj.real()}, return_zero, return_zero, pd.Series(["a"])), "data"),
        (lambda: bj.Model.from_priors({"k": dist.Poisson(1.0)}, return_zero), "'k'.*discrete"),
        (lambda: bj.interval(2, 1), "low"),
        (lambda: bj.real(-1), "shape"),
        (lambda: bj.simplex(1), "shape"),
        (lambda: bj.evidence(0, unit_gaussian(2).model), "key"),
        (lambda: bj.evidence(KEY, "model"), "model"),
        (lambda: bj.evidence(KEY, unit_gaussian(2).model, tol=0), "tol"),
        (lambda: bj.evidence(KEY, unit_gaussian(2).model, method="unknown"), "method"),
        (lambda: bj.evidence(KEY, unit_gaussian(2).model.with_data({"y": np.ones(3), "shift": 0})), "shapes"),
        (
            lambda: bj.evidence(KEY, bj.Model({"x": bj.real(2)}, return_zero, lambda p, d: p["x"])),
            "log_likelihood must",
        ),
        (
            lambda: bj.evidence(KEY, bj.Model({"x": bj.real(10**6)}, return_zero, return_zero)),
            "the maximum is 50000",
        ),
    ],
)
def test_invalid_input_raises_and_names_the_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def build_hierarchical_model(mean_prior, scale_prior):
    def log_prior(p, data):
        return (
            mean_prior(p["mu"])
            + scale_prior(p["sigma"])
            + norm.logpdf(p["effects"], p["mu"], p["sigma"]).sum()
        )

    return bj.Model({"mu": bj.real(), "sigma": bj.positive(), "effects": bj.real(4)}, log_prior, return_zero)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (bj.Model({"beta": bj.real(2)}, return_zero, return_zero), "beta"),
        (
            bj.Model(
                {"b": bj.real(), "s": bj.positive()},
                lambda p, d: norm.logpdf(p["b"]) - jnp.log(p["s"]),
                return_zero,
            ),
            "s",
        ),
        (build_hierarchical_model(lambda mu: 0.0, lambda sigma: -sigma), "mu"),
        (build_hierarchical_model(norm.logpdf, lambda sigma: -jnp.log(sigma)), "sigma"),
    ],
)
def test_undeclared_improper_prior_raises(model, name):
    with pytest.raises(ValueError, match=f"prior of '{name}' is improper"):
        bj.evidence(KEY, model)


def test_diffuse_and_heavy_tailed_priors_are_proper():
    priors = {
        "diffuse": dist.Gamma(1e-3, 1e-3),
        "far": dist.Normal(3e6, 1.0),
        "wide": dist.Normal(0.0, 1e12),
        "cauchy": dist.HalfCauchy(1e4),
        "log_normal": dist.LogNormal(0.0, 100.0),
    }
    with full_precision(float64=True):
        for model in (
            bj.Model.from_priors(priors, return_zero),
            build_hierarchical_model(norm.logpdf, lambda s: np.log(2 / np.pi) - jnp.log1p(s**2)),
        ):
            assert not check_model(KEY, model).improper.any()


def test_declared_improper_prior_gives_the_integral(assert_right):
    model = bj.Model(
        {"mu": bj.real()}, return_zero, lambda p, y: norm.logpdf(y, p["mu"], 2.0), 300.0, improper=("mu",)
    )
    result = bj.evidence(KEY, model)
    assert_right(result, 0.0)
    assert result.improper == ("mu",)
