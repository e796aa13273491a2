"""Users' functions may be annotated with names that exist only for the type checker."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesjax as bj

if TYPE_CHECKING:
    from jax.typing import ArrayLike

KEY = jax.random.key(0)
LOG_Z = stats.norm.logpdf(1.0, 0, np.sqrt(2))


def log_prior(params: dict[str, ArrayLike], y: ArrayLike) -> ArrayLike:
    return -(params["x"] ** 2 + np.log(2 * np.pi)) / 2


def log_likelihood(params: dict[str, ArrayLike], y: ArrayLike) -> ArrayLike:
    return -((y - params["x"]) ** 2 + np.log(2 * np.pi)) / 2


def sample_prior(key: ArrayLike, y: ArrayLike) -> dict[str, ArrayLike]:
    return {"x": jax.random.normal(key)}


def log_density(position: ArrayLike) -> ArrayLike:
    return log_prior({"x": position}, 1.0) + log_likelihood({"x": position}, 1.0)


def program(y: ArrayLike) -> None:
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)


def build_model(sd: ArrayLike) -> bj.Model:
    return bj.Model.from_priors({"x": dist.Normal(0, sd)}, log_likelihood, 3.0)


MODEL = bj.Model({"x": bj.real()}, log_prior, log_likelihood, 1.0, sample_prior)
BUILDERS = {
    "Model": lambda: MODEL,
    "from_log_density": lambda: bj.Model.from_log_density(log_density, np.zeros(())),
    "from_numpy": lambda: bj.from_numpy({"x": bj.real()}, log_prior, log_likelihood, 1.0),
    "from_numpyro": lambda: bj.from_numpyro(program, 1.0),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_evidence_accepts_annotated_model_functions(name, assert_right):
    assert_right(bj.evidence(KEY, BUILDERS[name]()), LOG_Z)


def test_gradient_accepts_annotated_model_functions():
    gradient = jax.grad(lambda y: bj.evidence(KEY, MODEL.with_data(y)).log_z)(1.0)
    assert gradient == pytest.approx(-0.5, abs=0.01)


def test_hyperparameter_functions_accept_annotated_builder():
    assert bj.empirical_bayes(KEY, build_model, 1.0).hyperparameters == pytest.approx(np.sqrt(8), rel=0.05)
    sensitivity = bj.prior_sensitivity(KEY, build_model, build_model(1.0), [1.0])
    assert sensitivity.log_bayes_factor == pytest.approx([0.0], abs=0.01)


def test_averages_accept_annotated_functions():
    def square(params: dict[str, ArrayLike]) -> ArrayLike:
        return params["x"] ** 2

    def outcome(params: dict[str, ArrayLike]) -> ArrayLike:
        return dist.Poisson(params["x"])

    draws = bj.Draws({"x": np.full((4, 50), 3.0)})
    assert bj.expectation(KEY, draws, square).value == 9
    assert bj.predictive(KEY, draws, outcome).mean == pytest.approx(3)


def test_chib_accepts_annotated_conditionals(assert_right):
    def conditional(state: dict[str, ArrayLike], y: ArrayLike) -> ArrayLike:
        return dist.Normal(y / 2, np.sqrt(0.5))

    sampler = bj.gibbs.sampler(MODEL, [bj.gibbs.block("x", conditional)], start=sample_prior)
    assert_right(bj.chib(KEY, sampler), LOG_Z)


def test_reversible_jump_accepts_annotated_moves():
    def shift(params: dict[str, ArrayLike], auxiliary: ArrayLike) -> dict[str, ArrayLike]:
        return {"x": jnp.asarray(params["x"]) + 0.5}

    def unshift(params: dict[str, ArrayLike], auxiliary: ArrayLike) -> dict[str, ArrayLike]:
        return {"x": jnp.asarray(params["x"]) - 0.5}

    models = {"a": MODEL, "b": MODEL.with_data(2.0)}
    result = bj.reversible_jump(KEY, models, moves=[bj.Move("a", "b", shift, unshift)])
    factor = result.log_bayes_factor("a", "b")
    assert abs(factor.value - 0.75) < 4 * factor.stderr < 0.2
