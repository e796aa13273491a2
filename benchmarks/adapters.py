"""The same models through each interface: their answers, and their warm time over a hand-written model's.

python -m benchmarks.adapters [answers | times]
"""

import sys
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pymc as pm
from jax.scipy.special import gammaln, log_ndtr
from numpyro.infer import MCMC, NUTS

import bayesjax as bj
from benchmarks import hard_problems, numpyro_problems, problems, pymc_problems
from benchmarks.harness import print_header, print_row, standardize, time_call
from benchmarks.problems import normal

KEY = jax.random.key(0)


def hierarchies():
    """Name, plain problem, NumPyro program with its arguments, and PyMC model."""
    schools, turtles = hard_problems.eight_schools(False), hard_problems.turtles()
    arguments = (*schools.model.data, False)
    yield (
        "eight schools",
        schools,
        (numpyro_problems.eight_schools, *arguments),
        pymc_problems.eight_schools(*arguments),
    )
    yield (
        "turtles",
        turtles,
        (numpyro_problems.turtles, *turtles.model.data),
        pymc_problems.turtles(*turtles.model.data),
    )


def answers():
    print_header("Problem", "From", "Error", "stderr", "With its own draws: error", "stderr", "Method")
    for name, (plain, truth, _), program, pymc_model in hierarchies():
        mcmc = MCMC(NUTS(program[0]), num_warmup=500, num_samples=2000, progress_bar=False)
        mcmc.run(KEY, *program[1:])
        with warnings.catch_warnings(action="ignore"):
            fits = {
                "Model": (plain, bj.nuts(KEY, plain)),
                "NumPyro": (bj.from_numpyro(*program), mcmc),
                "PyMC": (
                    bj.from_pymc(pymc_model),
                    pm.sample(model=pymc_model, chains=2, cores=1, random_seed=0, progressbar=False),
                ),
            }
        for source, (model, draws) in fits.items():
            alone, given = bj.evidence(KEY, model), bj.evidence(KEY, model, draws=draws)
            print_row(
                name,
                source,
                alone.log_z - truth,
                alone.stderr,
                given.log_z - truth,
                given.stderr,
                given.method,
            )


def numpyro_logistic(X, y, sd):
    beta = numpyro.sample("beta", dist.Normal(0, sd).expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def by_hand(family, X, y):
    """A regression on standardised columns as one would write it."""
    scaled = family in ("gaussian", "tobit")

    def log_prior(params, data):
        return normal(params["beta"], 0, 2).sum() - (params["sigma"] if scaled else 0)

    def log_likelihood(params, data):
        eta, y = data[0] @ params["beta"], data[1]
        if family == "poisson":
            return (y * eta - jax.numpy.exp(eta) - gammaln(y + 1.0)).sum()
        if scaled:
            density = normal(y, eta, params["sigma"])
            return (
                density
                if family == "gaussian"
                else jax.numpy.where(y > 0, density, log_ndtr(-eta / params["sigma"]))
            ).sum()
        return (jax.nn.log_sigmoid if family == "logit" else log_ndtr)((2 * y - 1) * eta).sum()

    params = {"beta": bj.real(X.shape[1])} | ({"sigma": bj.positive()} if scaled else {})
    return bj.Model(params, log_prior, log_likelihood, (X, y))


def report(name, interface, model, plain):
    """The two take turns, so that a change in the machine's speed affects both."""
    runs = [
        [time_call(bj.evidence, jax.random.key(seed), m)[1] for m in (model, plain)] for seed in range(10)
    ]
    ours, theirs = np.median(runs[1:], 0)
    print_row(name, interface, ours, theirs, ours / theirs)


def times():
    print_header("Problem", "Through", "Warm s", "By hand, s", "Ratio (1.5)")
    for name, (plain, *_), program, pymc_model in hierarchies():
        report(name, "NumPyro", bj.from_numpyro(*program), plain)
        report(name, "PyMC", bj.from_pymc(pymc_model), plain)
    plain = problems.pima().model
    arguments = plain.data["X"], plain.data["y"], 10.0
    report("Pima logit", "NumPyro", bj.from_numpyro(numpyro_logistic, *arguments), plain)
    report("Pima logit", "PyMC", bj.from_pymc(pymc_problems.logistic(*arguments)), plain)

    pima, mroz = (pd.DataFrame(bj.datasets.load(name)) for name in ("pima", "mroz"))
    mroz["hours"] /= 1000
    for family, frame, response in [
        ("gaussian", mroz, "hours"),
        ("tobit", mroz, "hours"),
        ("poisson", pima, "npreg"),
        ("logit", pima, "diabetes"),
        ("probit", pima, "diabetes"),
    ]:
        columns = [name for name in frame if name != response][:4]
        model = bj.regression(f"{response} ~ {' + '.join(columns)}", frame, family)
        report(
            f"{response}, {family}",
            "formula",
            model,
            by_hand(family, standardize(*(frame[c] for c in columns)), frame[response]),
        )


if __name__ == "__main__":
    parts = {"answers": answers, "times": times}
    for part in sys.argv[1:] or parts:
        parts[part]()
