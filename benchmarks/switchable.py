"""One model whose data select a regular, funnel-shaped, multimodal or invalid posterior.

Tests of every method share its compiled programs. With ``log_sd ~ N(0, scale_sd^2)``, three effects are
``N(0, exp(log_sd)^2)``, and each is observed with unit noise, either directly or squared.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import special, stats

import bayesjax as bj

Y = np.array([1.0, -2.0, 0.5])
REGULAR = {"y": Y, "scale_sd": 0.05, "squaring": 0.0, "shift": 0.0, "nan_threshold": np.inf}
FUNNEL = REGULAR | {"scale_sd": 1.5}
TWO_MODES = REGULAR | {"y": np.array([9.0, -2.0, -2.0]), "squaring": 1.0}
EIGHT_MODES = TWO_MODES | {"y": np.full(3, 9.0)}
PARTLY_NAN = REGULAR | {"nan_threshold": 1.0}
_NODES, _NODE_STEP = np.linspace(-7, 7, 281, retstep=True)


def log_prior(params, data):
    effects = norm.logpdf(params["effects"], 0, jnp.exp(params["log_sd"])).sum()
    return norm.logpdf(params["log_sd"], 0, data["scale_sd"]) + effects


def log_likelihood(params, data):
    effects = params["effects"]
    value = norm.logpdf(data["y"], effects + data["squaring"] * (effects**2 - effects)).sum() + data["shift"]
    return jnp.where(effects[0] > data["nan_threshold"], jnp.nan, value)


def sample_prior(key, data):
    noise = jax.random.normal(key, (4,))
    log_sd = data["scale_sd"] * noise[0]
    return {"log_sd": log_sd, "effects": jnp.exp(log_sd) * noise[1:]}


MODEL = bj.Model(
    {"log_sd": bj.real(), "effects": bj.real(3)}, log_prior, log_likelihood, REGULAR, sample_prior
)


def compute_log_terms(data):
    """Return the variance of the effects at each quadrature node of log_sd, and the node's log term."""
    variance = np.exp(2 * data["scale_sd"] * _NODES)
    if data["squaring"]:
        x, step = np.linspace(-8, 8, 1601, retstep=True)
        log_priors = stats.norm.logpdf(x, 0, np.sqrt(variance)[:, None, None])
        marginals = special.logsumexp(log_priors + stats.norm.logpdf(data["y"][:, None], x**2), 2) + np.log(
            step
        )
    else:
        marginals = stats.norm.logpdf(data["y"], 0, np.sqrt(1 + variance)[:, None])
    return variance, marginals.sum(1) + stats.norm.logpdf(_NODES) + np.log(_NODE_STEP) + data["shift"]


def compute_log_z(data):
    return special.logsumexp(compute_log_terms(data)[1])


def compute_effect_means(data):
    """For direct observations. The gradient of log Z in y is this minus y."""
    variance, log_terms = compute_log_terms(data)
    return special.softmax(log_terms) @ (variance / (1 + variance)) * data["y"]


def sample_posterior(data, seed=0):
    """Return exact draws for direct observations, up to the width of a quadrature cell."""
    rng = np.random.default_rng(seed)
    nodes = rng.choice(_NODES, (4, 1000), p=special.softmax(compute_log_terms(data)[1]))
    log_sd = data["scale_sd"] * (nodes + _NODE_STEP * rng.uniform(-0.5, 0.5, nodes.shape))
    shrinkage = special.expit(2 * log_sd)[..., None]
    return {"log_sd": log_sd, "effects": rng.normal(shrinkage * data["y"], np.sqrt(shrinkage))}
