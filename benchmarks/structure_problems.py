"""Multilevel and latent models of any size, whose dependence structure is known."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import bayesjax as bj


def compute_scale_prior(scale):
    return np.log(2) + norm.logpdf(scale).sum()


def compute_grouped_prior(params, y):
    effects = norm.logpdf(params["x"], params["mean"], params["scale"]).sum()
    return norm.logpdf(params["mean"]) + compute_scale_prior(params["scale"]) + effects


def compute_series_prior(params, y):
    x, mean, scale = params["x"], params["mean"], params["scale"]
    expected = mean + 0.8 * jnp.append(0, x[:-1] - mean)
    return norm.logpdf(mean) + compute_scale_prior(scale) + norm.logpdf(x, expected, scale).sum()


def compute_direct_likelihood(params, y):
    return norm.logpdf(y, params["x"], 0.5).sum()


def compute_crossed_likelihood(params, data):
    return norm.logpdf(data["y"], params["x"][data["levels"]].sum(1)).sum()


def compute_slope_likelihood(params, y):
    return norm.logpdf(y, params["x"].reshape(-1, 2) @ np.array([[1, 1, 1], [0, 1, 2.0]])).sum()


def build_model(dim, log_prior, log_likelihood, data):
    """Coordinate 0 is the mean of the effects, and coordinate 1 is their log scale."""
    params = {"mean": bj.real(), "scale": bj.positive(), "x": bj.real(dim - 2)}
    return bj.Model(params, log_prior, log_likelihood, data)


def draw_observations(*shape):
    return np.random.default_rng(0).normal(0.3, 1, shape)


def build_grouped(dim):
    return build_model(dim, compute_grouped_prior, compute_direct_likelihood, draw_observations(dim - 2))


def build_slopes(dim):
    return build_model(
        dim, compute_grouped_prior, compute_slope_likelihood, draw_observations(dim // 2 - 1, 3)
    )


def build_series(dim):
    return build_model(dim, compute_series_prior, compute_direct_likelihood, draw_observations(dim - 2))


def build_crossed(dim):
    """Each level of the first factor has 4 rows. The second factor has a tenth of the effects."""
    second_count = dim // 10
    first = np.repeat(np.arange(second_count, dim - 2), 4)
    levels = np.stack([first, np.random.default_rng(0).integers(second_count, size=len(first))], 1)
    data = {"levels": levels, "y": draw_observations(len(levels))}
    return build_model(dim, compute_grouped_prior, compute_crossed_likelihood, data)


def build_dense(dim):
    """A non-centred random walk."""

    def compute_likelihood(params, y):
        return norm.logpdf(y, jnp.cumsum(params["x"])).sum()

    return build_model(dim, compute_grouped_prior, compute_likelihood, draw_observations(dim - 2))


BUILDERS = {
    "grouped": build_grouped,
    "slopes": build_slopes,
    "series": build_series,
    "crossed": build_crossed,
    "dense": build_dense,
}
