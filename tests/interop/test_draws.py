"""The import of posterior draws from other libraries, and the export of results to them."""

import arviz
import blackjax
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray
from numpyro.infer import MCMC, BarkerMH
from scipy import special, stats

import bayesjax as bj
from bayesjax.core.given_draws import read_points
from bayesjax.engine.chains import run_chain
from bayesjax.numerics.precision import full_precision

KEY = jax.random.key(0)
Y = np.array([0.5, -1.0])
LOG_Z = stats.norm.logpdf(Y, 0, np.sqrt(2)).sum() + special.betaln(4, 8) + np.log(special.comb(10, 3))


def program(y):
    with numpyro.plate("site", 2):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
    numpyro.sample("heads", dist.Binomial(10, numpyro.sample("p", dist.Uniform())), obs=3)


MODEL = bj.from_numpyro(program, Y)


@pytest.fixture(scope="module")
def mcmc():
    mcmc = MCMC(BarkerMH(program), num_warmup=0, num_samples=200, progress_bar=False)
    mcmc.run(KEY, Y)
    return mcmc


def read_in_float64(draws, model=MODEL):
    with full_precision(float64=True):
        return read_points(model, draws)


def test_arviz_coordinates_label_the_exported_result(assert_right):
    rng = np.random.default_rng(0)
    posterior = {"mean": rng.normal(Y / 2, np.sqrt(0.5), (2, 1000, 2)), "p": rng.beta(4, 8, (2, 1000))}
    draws = arviz.from_dict({"posterior": posterior}, coords={"site": ["a", "b"]}, dims={"mean": ["site"]})
    result = bj.evidence(KEY, MODEL, draws=draws)
    assert_right(result, LOG_Z)
    assert result.method == "bridge_sampling"

    tree = result.to_arviz()
    assert tree.posterior["mean"].dims == ("chain", "draw", "site")
    assert tree["evidence"]["log_z"] == result.log_z
    mean = float(tree.posterior["mean"].sel(site="b").mean())
    assert mean == pytest.approx(-0.5, abs=4 * np.sqrt(0.5 / result.draws.ess))
    assert list(result.draws.to_frame()) == ["mean[a]", "mean[b]", "p"]


def test_every_container_gives_the_same_points(mcmc):
    values, expected = jax.device_get(mcmc.get_samples()), read_in_float64(mcmc)
    assert expected.shape == (200, 3) and np.isfinite(expected).all()
    inference = arviz.from_numpyro(mcmc)
    tree = bj.Draws({name: value[None] for name, value in values.items()}).to_arviz()
    matrix = np.column_stack([values["mean"], values["p"]])
    stan = pd.DataFrame({"lp__": 0.0, "p": values["p"], "mean[2]": matrix[:, 1], "mean[1]": matrix[:, 0]})
    for container in (
        inference,
        inference.posterior,
        arviz.extract(inference),
        tree,
        xarray.DataTree.from_dict(
            {"posterior": bj.Draws(values).to_dataset().transpose("draw", ..., "chain")}
        ),
        bj.Draws(values).to_frame(),
        stan,
        stan.rename(columns={"mean[1]": "mean.1", "mean[2]": "mean.2"}),
        matrix,
        matrix.reshape(2, -1, 3),
        [{"mean": row[:2], "p": row[2]} for row in matrix],
    ):
        np.testing.assert_array_equal(read_in_float64(container), expected)


def test_blackjax_states_are_unconstrained_or_any_pytree():
    def run_random_walk(log_density, position):
        kernel = blackjax.additive_step_random_walk.normal_random_walk(log_density, 1.0)
        return jax.jit(lambda: run_chain(KEY, kernel.step, kernel.init(position), 200)[1])()

    states = run_random_walk(MODEL.log_density, np.zeros(3, "float32"))
    np.testing.assert_allclose(read_in_float64(states), states.position, atol=1e-6)

    def log_density(position):
        return -position[0] @ position[0] - position[1]["b"] ** 2

    initial_position = (np.zeros(2, "float32"), {"b": np.float32(0)})
    states, model = (
        run_random_walk(log_density, initial_position),
        bj.Model.from_log_density(log_density, initial_position),
    )
    for container in (states, states.position):
        np.testing.assert_array_equal(
            read_in_float64(container, model), np.column_stack(jax.tree.leaves(states.position))
        )


def test_labels_are_checked_and_failed_draws_are_not_exported():
    with pytest.raises(ValueError, match=r"coords\['site'\] has 3 labels"):
        bj.Model({"x": bj.real(2)}, sum, sum, dims={"x": "site"}, coords={"site": "abc"})
    with pytest.raises(ValueError, match="not reliable"):
        bj.Draws({"x": np.zeros((1, 9))}, status=bj.Status.NOT_CONVERGED).to_arviz()
