"""Normalised priors of many structures, for the check of the prior's mass."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import stats
from jax.scipy.special import gammaln, logsumexp

import bayesjax as bj

normal = stats.norm.logpdf


def build_model(log_prior, **params):
    """A model with likelihood 1. `log_prior` takes the parameters by name and returns a list of terms."""
    return bj.Model(params, lambda p, _: sum(map(jnp.sum, log_prior(**p))), lambda p, _: 0.0)


def build_single(prior):
    return build_model(lambda x: [prior.log_prob(x)], x=bj.Support.of(prior.support, prior.shape()))


def half_cauchy(x, scale=1.0):
    return np.log(2) + stats.cauchy.logpdf(x, 0, scale)


def build_hierarchy(count, scale_prior, effect=normal, power=1.0, mean_sd=5.0):
    return build_model(
        lambda mean, scale, x: [
            normal(mean, 0, mean_sd),
            scale_prior.log_prob(scale),
            effect(x, mean, scale**power),
        ],
        mean=bj.real(),
        scale=bj.Support.of(scale_prior.support),
        x=bj.real(count),
    )


def build_horseshoe(count, is_nested=False):
    def log_prior(tau, local, x):
        if is_nested:
            return [half_cauchy(tau), half_cauchy(local, tau), normal(x, 0, local)]
        return [half_cauchy(tau), half_cauchy(local), normal(x, 0, tau * local)]

    return build_model(log_prior, tau=bj.positive(), local=bj.positive(count), x=bj.real(count))


def build_random_walk(count, step=normal, level_sd=10.0):
    return build_model(
        lambda sd, x: [half_cauchy(sd), normal(x[0], 0, level_sd), step(jnp.diff(x), 0, sd)],
        sd=bj.positive(),
        x=bj.real(count),
    )


def build_autoregression(count):
    def log_prior(mean, phi, sd, x):
        start = normal(x[0], mean, sd / jnp.sqrt(1 - phi**2))
        return [normal(mean), -np.log(2), -sd, start, normal(x[1:], mean + phi * (x[:-1] - mean), sd)]

    return build_model(log_prior, mean=bj.real(), phi=bj.interval(-1, 1), sd=bj.positive(), x=bj.real(count))


def build_gaussian_process(count):
    distances = np.abs(np.subtract.outer(*[np.linspace(0, 1, count)] * 2))

    def log_prior(length, x):
        covariance = jnp.exp(-((distances / length) ** 2)) + 0.01 * np.eye(count)
        return [
            stats.gamma.logpdf(length, 2),
            stats.multivariate_normal.logpdf(x, np.zeros(count), covariance),
        ]

    return build_model(log_prior, length=bj.positive(), x=bj.real(count))


def build_correlated_effects(count):
    def log_prior(sd, correlation, x):
        effects = dist.MultivariateNormal(0, correlation * jnp.outer(sd, sd))
        return [-sd, dist.LKJ(2, 2.0).log_prob(correlation), effects.log_prob(x)]

    return build_model(log_prior, sd=bj.positive(2), correlation=bj.correlation(2), x=bj.real(count, 2))


def build_ordered(count, log_density):
    return build_model(lambda x: [log_density(x), gammaln(count + 1.0)], x=bj.ordered(count))


def build_mixture(dim, means, sds):
    def log_prior(x):
        return [logsumexp(normal(x[:, None], np.array(means), np.array(sds)).sum(0)) - np.log(len(means))]

    return build_model(log_prior, x=bj.real(dim))


def restrict(condition, log_mass):
    return jnp.where(condition, -log_mass, -np.inf)


RING = np.roll(np.eye(12), 1, 0) + np.roll(np.eye(12), -1, 0)
SINGLE_PRIORS = {
    "Gamma(0.001, 0.001)": dist.Gamma(1e-3, 1e-3),
    "Gamma(1e-6, 1e-6)": dist.Gamma(1e-6, 1e-6),
    "InverseGamma(0.001, 0.001)": dist.InverseGamma(1e-3, 1e-3),
    "Beta(0.01, 0.01)": dist.Beta(0.01, 0.01),
    "Beta(1e4, 3)": dist.Beta(1e4, 3.0),
    "Cauchy, scale 1e6": dist.Cauchy(0.0, 1e6),
    "Student t, 0.2 degrees": dist.StudentT(0.2),
    "far and narrow": dist.Normal(np.array([3e6, 0, -1e9, 0]), np.array([1, 1e12, 0.1, 1e-9])),
    "LogNormal(0, 100)": dist.LogNormal(0.0, 100.0),
    "LogNormal(30, 0.01)": dist.LogNormal(30.0, 0.01),
    "Pareto": dist.Pareto(1.0, 0.5),
    "Laplace, 300 scales": dist.Laplace(1.0, np.linspace(0.1, 30, 300)),
    "2,000 normals": dist.Normal(0.0, np.full(2000, 10.0)),
    "Dirichlet(0.05)": dist.Dirichlet(np.full(5, 0.05)),
    "Dirichlet, 30 entries": dist.Dirichlet(np.linspace(0.5, 5, 30)),
    "LKJ, 5 x 5": dist.LKJ(5, 1.0),
    "LKJCholesky, 4 x 4": dist.LKJCholesky(4, 2.0),
    "Wishart": dist.Wishart(5.0, np.eye(3) + 0.5),
    "inverse Wishart": dist.InverseWishart(5.0, np.eye(3)),
    "correlated normals": dist.MultivariateNormal(np.arange(50.0), 0.999 + 0.001 * np.eye(50)),
    "multivariate t": dist.MultivariateStudentT(3.0, np.zeros(6), np.tri(6)),
    "CAR": dist.CAR(0.0, 0.9, 2.0, RING),
}
BUILDERS = {name: partial(build_single, prior) for name, prior in SINGLE_PRIORS.items()} | {
    "centred hierarchy": partial(build_hierarchy, 8, dist.HalfCauchy(5.0)),
    "hierarchy, 1 effect": partial(build_hierarchy, 1, dist.HalfNormal()),
    "hierarchy, 1,000 effects": partial(build_hierarchy, 1000, dist.HalfNormal()),
    "hierarchy, vague precision": partial(
        build_hierarchy, 10, dist.Gamma(1e-3, 1e-3), power=-0.5, mean_sd=1e3
    ),
    "hierarchy, uniform sd": partial(build_hierarchy, 10, dist.Uniform(0.0, 100.0)),
    "hierarchy, Cauchy effects": partial(build_hierarchy, 10, dist.HalfNormal(), stats.cauchy.logpdf),
    "hierarchy, Laplace effects": partial(build_hierarchy, 3, dist.Exponential(), stats.laplace.logpdf),
    "log-normal effects": partial(
        build_model,
        lambda sd, x: [-sd, dist.LogNormal(0, sd).log_prob(x)],
        sd=bj.positive(),
        x=bj.positive(3),
    ),
    "funnel": partial(
        build_model, lambda x: [normal(x[0], 0, 3), normal(x[1:], 0, jnp.exp(x[0] / 2))], x=bj.real(10)
    ),
    "banana": partial(
        build_model, lambda x: [normal(x[0], 0, 10), normal(x[1], x[0] ** 2, 0.1)], x=bj.real(2)
    ),
    "horseshoe": partial(build_horseshoe, 30),
    "nested horseshoe": partial(build_horseshoe, 10, True),
    "random walk": partial(build_random_walk, 100),
    "random walk, vague level": partial(build_random_walk, 20, level_sd=1e6),
    "random walk, Laplace steps": partial(build_random_walk, 6, stats.laplace.logpdf),
    "autoregression": partial(build_autoregression, 30),
    "Gaussian process": partial(build_gaussian_process, 15),
    "correlated effects": partial(build_correlated_effects, 10),
    "ordered normals": partial(build_ordered, 4, partial(normal, scale=10)),
    "ordered Cauchy": partial(build_ordered, 9, stats.cauchy.logpdf),
    "far modes": partial(build_mixture, 1, [-100.0, 70.0], [0.1, 0.2]),
    "hidden spike": partial(build_mixture, 1, [0.0, 3.3], [10.0, 0.005]),
    "two modes, 5 dimensions": partial(build_mixture, 5, [-5.0, 5.0], [1.0, 1.0]),
    "hidden mode, 5 dimensions": partial(build_mixture, 5, [0.0, 3.3], [10.0, 0.1]),
    "spike and slab": partial(
        build_model,
        lambda w, x: [jnp.logaddexp(jnp.log(w) + normal(x, 0, 1e-3), jnp.log1p(-w) + normal(x, 0, 10))],
        w=bj.interval(0, 1),
        x=bj.real(10),
    ),
    "sign constraints": partial(
        build_model, lambda x: [normal(x), restrict(x > 0, -np.log(2))], x=bj.real(12)
    ),
    "order constraint": partial(
        build_model, lambda x: [normal(x), restrict(jnp.all(jnp.diff(x) > 0), -np.log(24))], x=bj.real(4)
    ),
    "excluded quadrant": partial(
        build_model, lambda x: [normal(x), restrict(jnp.any(x > 0), np.log(0.75))], x=bj.real(2)
    ),
    "stationarity triangle": partial(
        build_model, lambda x: [restrict((x[1] > -1) & (x[1] < 1 - jnp.abs(x[0])), np.log(4))], x=bj.real(2)
    ),
}
