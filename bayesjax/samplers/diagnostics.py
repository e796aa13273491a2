"""Diagnostics of arrays of shape ``(chain, draw, ...)``, with one value for each trailing index."""

import jax.numpy as jnp
from jax import Array
lazy from blackjax import diagnostics


def rhat(values: Array) -> Array:
    """Return the split R-hat (Gelman et al. 2013)."""
    return diagnostics.potential_scale_reduction(_split_chains(values)).reshape(values.shape[2:])


def effective_sample_size(values: Array) -> Array:
    """Return the ESS of the mean, by Geyer's initial monotone sequence on split chains."""
    return diagnostics.effective_sample_size(_split_chains(values)).reshape(values.shape[2:])


def compute_mean_stderr(values: Array) -> Array:
    """Return the standard error of the mean, with autocorrelation and between-chain variance."""
    ess = jnp.clip(effective_sample_size(values), 1, values.shape[0] * values.shape[1])
    return jnp.std(values, (0, 1)) / jnp.sqrt(ess)


def _split_chains(values: Array) -> Array:
    half_length = values.shape[1] // 2
    return values[:, : 2 * half_length].reshape(2 * values.shape[0], half_length, *values.shape[2:])
