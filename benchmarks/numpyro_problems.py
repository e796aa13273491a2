"""The hard problems again, as NumPyro programs."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesjax as bj
from benchmarks import hard_problems as plain
from benchmarks.problems import Problem


def eight_schools(y, sigma, centred):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        if centred:
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def turtles(survived, weight, clutch, clutch_effects=True):
    alpha = numpyro.sample("alpha", dist.Normal(0, np.sqrt(10)).expand([2]))
    eta = alpha[0] + alpha[1] * weight
    if clutch_effects:
        # A uniform share gives the variance the density 1 / (1 + variance)^2.
        share = numpyro.sample("share", dist.Uniform())
        eta += numpyro.sample("b", dist.Normal(0, jnp.sqrt(share / (1 - share))).expand([31]))[clutch]
    numpyro.factor("survived", plain.log_ndtr((2 * survived - 1) * eta))


def galaxy(y, k, shared_variance):
    mu = numpyro.sample("mu", dist.Normal(20, 10).expand([k]))
    variance = numpyro.sample("variance", dist.InverseGamma(3, 20).expand([] if shared_variance else [k]))
    w = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
    numpyro.sample(
        "y", dist.MixtureSameFamily(dist.Categorical(w), dist.Normal(mu, jnp.sqrt(variance))), obs=y
    )


def two_modes(data):
    numpyro.factor(
        "y", plain.modes_likelihood({"x": numpyro.sample("x", dist.Normal(0, 10).expand([5]))}, data)
    )


def ridge(data):
    x, y = numpyro.sample("x", dist.Uniform(-3, 3)), numpyro.sample("y", dist.Uniform(-1, 2))
    numpyro.factor("ridge", plain.ridge_likelihood({"x": x, "y": y}, None))


def scales(data):
    x = numpyro.sample("x", dist.Normal(2 * plain.SCALES, plain.SCALES))
    numpyro.sample("y", dist.Normal(plain.MIXING @ (x / plain.SCALES)), obs=np.zeros(5))


def discontinuous(y):
    change, level = (
        numpyro.sample("change", dist.Uniform(0, 40)),
        numpyro.sample("level", dist.Normal(0, 3).expand([2])),
    )
    numpyro.sample("y", dist.Normal(jnp.where(np.arange(40) < change, level[0], level[1])), obs=y)


def regression(data):
    tau = numpyro.sample("tau", dist.Gamma(2, 2))
    beta = numpyro.sample("beta", dist.Normal(0, tau**-0.5).expand([data["X"].shape[1]]))
    numpyro.sample("y", dist.Normal(data["X"] @ beta, tau**-0.5), obs=data["y"])


def random_intercepts(data):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 2)), numpyro.sample("tau", dist.HalfNormal(1))
    with numpyro.plate("group", 500):
        a = numpyro.sample("a", dist.Normal(mu, tau))
    numpyro.sample("y", dist.Normal(a[data[1]]), obs=data[0])


def like(name, program, *settings, unpack=False):
    """The program on the data of the plain problem of that name."""
    model, *truth = plain.BUILDERS[name]()
    return Problem(bj.from_numpyro(program, *(model.data if unpack else [model.data]), *settings), *truth)


BUILDERS = {
    f"{name} (NumPyro)": partial(like, name, program, *settings, unpack=program in (eight_schools, turtles))
    for name, program, *settings in [
        ("eight schools, centred", eight_schools, True),
        ("eight schools, non-centred", eight_schools, False),
        ("turtles, fixed", turtles, False),
        ("turtles, clutch effects", turtles, True),
        ("galaxy k=2", galaxy, 2, True),
        ("galaxy k=3", galaxy, 3, True),
        ("galaxy k=3, own variances", galaxy, 3, False),
        ("two modes", two_modes),
        ("ridge at a bound", ridge),
        ("scales 1e10 apart", scales),
        ("discontinuous", discontinuous),
        ("regression d=500", regression),
        ("500 groups, normal", random_intercepts),
    ]
}
