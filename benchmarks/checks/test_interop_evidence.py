"""Whole `evidence` calls on converted models and on draws from NumPyro's NUTS."""

import dataclasses
import math
import os
import subprocess
import sys

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import bayesjax as bj
from bayesjax.core.structure import ModelStructure
from benchmarks import hard_problems, numpyro_problems, pymc_problems

KEY = jax.random.key(0)


def test_evidence_from_nuts_draws_exports_coordinates(assert_right):
    def program(y):
        with numpyro.plate("site", 2):
            numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
        numpyro.sample("heads", dist.Binomial(10, numpyro.sample("p", dist.Uniform())), obs=3)

    y = np.array([0.5, -1.0])
    model = bj.from_numpyro(program, y)
    mcmc = MCMC(NUTS(program), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, y)
    draws = arviz.from_numpyro(mcmc, coords={"site": ["a", "b"]}, dims={"mean": ["site"]})
    result = bj.evidence(KEY, model, draws=draws)
    assert_right(result, stats.norm.logpdf(y, 0, np.sqrt(2)).sum() - np.log(11))
    assert result.method == "bridge_sampling" and result.log_z == bj.evidence(KEY, model, draws=mcmc).log_z
    summary = arviz.summary(result.to_arviz(), kind="stats", round_to="none")
    stderr = np.sqrt(0.5 / result.draws.ess)
    assert float(summary.loc["mean[b]", "mean"]) == pytest.approx(-0.5, abs=4 * stderr)


@pytest.mark.parametrize("is_centred", [True, False])
@pytest.mark.parametrize("library", ["numpyro", "pymc"])
def test_hierarchy_matches_quadrature(library, is_centred, assert_right):
    reference, expected, *_ = hard_problems.eight_schools(is_centred)
    if library == "numpyro":
        model = bj.from_numpyro(numpyro_problems.eight_schools, *reference.data, is_centred)
    else:
        model = bj.from_pymc(pymc_problems.eight_schools(*reference.data, is_centred))
    assert_right(bj.evidence(KEY, model), expected)


def test_incorrect_candidate_hyperparameters_do_not_change_the_evidence(assert_right):
    reference, expected, *_ = hard_problems.eight_schools(True)
    model = bj.from_numpyro(numpyro_problems.eight_schools, *reference.data, True)
    structure = ModelStructure(candidate_hyperparameters=np.array([4, 7]))
    assert_right(bj.evidence(KEY, dataclasses.replace(model, structure=structure)), expected)


def test_numpy_model_keeps_float64_precision_with_and_without_draws(assert_right):
    def log_likelihood(params, counts):
        return sum(k * math.log(params["rate"]) - params["rate"] - math.lgamma(k + 1) for k in counts) - 1e7

    counts = np.array([3, 7, 4, 6])
    expected = special.gammaln(21) - 21 * np.log(5) - special.gammaln(counts + 1).sum() - 1e7
    model = bj.from_numpy({"rate": bj.positive()}, lambda params, _: -params["rate"], log_likelihood, counts)
    result = bj.evidence(KEY, model, draws={"rate": np.random.default_rng(0).gamma(21, 1 / 5, 2000)})
    assert_right(result, expected)
    assert result.method == "bridge_sampling"
    assert_right(bj.evidence(KEY, model), expected)


def test_numpyro_dependent_and_ordered_supports_keep_prior_mass(assert_right):
    def program(limit):
        upper = numpyro.sample("upper", dist.Uniform(1.0, limit))
        x = numpyro.sample("x", dist.Uniform(0, upper))
        ordered = dist.TransformedDistribution(dist.Normal(jnp.zeros(2)), dist.transforms.OrderedTransform())
        numpyro.sample("cutpoints", ordered)
        numpyro.factor("mean", jnp.log(x))

    result = bj.importance_sampling(KEY, bj.from_numpyro(program, 5.0))
    assert_right(result, np.log(1.5))
    assert (result.draws["x"] < result.draws["upper"]).all()


def test_pymc_transforms_keep_prior_mass(assert_right):
    with pm.Model() as model:
        pm.Uniform("x", 0, pm.TruncatedNormal("upper", 0, 1, lower=1, upper=3))
        pm.Dirichlet("weights", [8.0, 9.0, 10.0])
        pm.ZeroSumNormal("effects", shape=3)
        pm.Potential("shift", pm.Data("amount", 2.0))
    assert_right(bj.evidence(KEY, bj.from_pymc(model)), 2.0)


def test_from_pymc_keeps_settings_of_new_process():
    code = (
        "import os, jax, pymc as pm, bayesjax as bj\n"
        "with pm.Model() as model: pm.Normal('x')\n"
        "bj.from_pymc(model)\n"
        "print(jax.config.jax_enable_x64, os.environ.get('XLA_FLAGS'), jax.device_count('cpu'))"
    )
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert output.strip() == f"False {os.environ.get('XLA_FLAGS')} 1"


def test_lkj_evidence_matches_numpyro(assert_right):
    size, concentration = 2, 3.0
    y = np.random.default_rng(0).multivariate_normal(np.zeros(size), 0.5 + 0.5 * np.eye(size), 12)
    with pm.Model() as model:
        root, _, _ = pm.LKJCholeskyCov("root", n=size, eta=concentration, sd_dist=pm.LogNormal.dist(0, 0.5))
        pm.MvNormal("y", np.zeros(size), chol=root, observed=y)

    def program(y):
        sd = numpyro.sample("sd", dist.LogNormal(0, 0.5).expand([size]))
        root = numpyro.sample("root", dist.LKJCholesky(size, concentration))
        numpyro.sample("y", dist.MultivariateNormal(np.zeros(size), scale_tril=sd[:, None] * root), obs=y)

    expected = bj.evidence(jax.random.key(1), bj.from_numpyro(program, y))
    assert expected.reliable
    assert_right(bj.evidence(KEY, bj.from_pymc(model)), expected.log_z, truth_error=expected.stderr)


def test_pymc_evidence_compiles_nothing_for_new_data(assert_right, count_compilations):
    with pm.Model() as pymc_model:
        pm.Poisson("y", pm.Exponential("rate", 1.0), observed=[3, 7])
    model, results = bj.from_pymc(pymc_model), []
    assert bj.evidence(KEY, model).reliable
    other = model.with_data({"y": np.array([4, 6])})
    assert count_compilations(lambda: results.append(bj.evidence(KEY, other))) == 0
    assert_right(results[0], np.log(special.comb(10, 4)) - 11 * np.log(3))
