"""The named families, in parameters of unit scale that are relative to an initial Gaussian fit."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.core.proposal import Proposal
from bayesjax.numerics import sobol
from bayesjax.numerics.types import PyTree
from bayesjax.proposals.flow import Flow
from bayesjax.proposals.gaussian import Gaussian, LowRankGaussian, StudentT
from bayesjax.proposals.mixture import Mixture
from bayesjax.proposals.warped import MAX_SKEW, Warped

FAMILIES = ("mean_field", "full_rank", "student_t", "low_rank", "warped", "flow")
DIAGONAL_FAMILIES = ("mean_field", "low_rank")


def parametrize(
    key: Array, family: str, initial_fit: Gaussian | Mixture, rank: int
) -> tuple[PyTree, Callable[[PyTree], Proposal]]:
    """Return the initial parameters, and the function that makes a proposal of them."""
    if not isinstance(initial_fit, Mixture):
        parameters = _initialize_parameters(key, family, initial_fit.dim, rank)
        return parameters, functools.partial(_build_component, family, initial_fit)
    components = initial_fit.components
    stacked = jax.vmap(lambda component: _initialize_parameters(key, family, component.dim, rank))(components)

    def build_mixture(parameters: tuple[Array, PyTree]) -> Proposal:
        log_weights, values = parameters
        return Mixture(log_weights, jax.vmap(functools.partial(_build_component, family))(components, values))

    return (initial_fit.log_weights, stacked), build_mixture


def _initialize_parameters(key: Array, family: str, dim: int, rank: int) -> dict[str, PyTree]:
    parameters: dict[str, PyTree] = {"shift": jnp.zeros(dim), "log_scale": jnp.zeros(dim)}
    if family == "low_rank":
        # A factor of zero is a saddle point.
        parameters["factor"] = 0.01 * sobol.normal(key, 1, rank, num_replicates=dim)[:, 0]
    elif family == "flow":
        parameters["flow"] = Flow.initial(key, dim)
    elif family != "mean_field":
        parameters["lower"] = jnp.zeros((dim, dim))
    if family == "warped":
        parameters |= {"skew": jnp.zeros(dim), "tilt": jnp.zeros(dim)}
    return parameters


def _compute_principal_axes(initial_fit: Gaussian) -> Array:
    """Return a root of the correlation matrix, widest axes first, since the narrow ones curve along them."""
    rows = initial_fit.scale / jnp.linalg.norm(initial_fit.scale, axis=1, keepdims=True)
    variances, axes = jnp.linalg.eigh(rows @ rows.T)
    return (axes * jnp.sqrt(jnp.maximum(variances, 1e-12)))[:, ::-1]


def _build_component(family: str, initial_fit: Gaussian, parameters: dict[str, PyTree]) -> Proposal:
    mean, scale_factor = initial_fit.unwhiten(parameters["shift"]), jnp.exp(parameters["log_scale"])
    # Adam moves every entry at the same rate, so the entries of a matrix are scaled down by sqrt(dim).
    damping, root = initial_fit.dim**-0.5, initial_fit.scale
    if family in (*DIAGONAL_FAMILIES, "flow"):
        # A flow keeps the axes, so that its splines act on the model's own coordinates.
        scale = scale_factor * (root if root.ndim == 1 else jnp.linalg.norm(root, axis=1))
        if family == "flow":
            flow, identity = parameters["flow"], jnp.eye(initial_fit.dim)
            mixing = _compute_principal_axes(initial_fit) @ (identity + damping * (flow.mixing - identity))
            return dataclasses.replace(flow, mixing=mixing, base=Gaussian(mean, scale))
        if family == "low_rank":
            return LowRankGaussian(mean, scale, scale[:, None] * parameters["factor"])
        return Gaussian(mean, scale)
    scale = root @ (jnp.diag(scale_factor) + damping * jnp.tril(parameters["lower"], -1))
    if family == "warped":
        skew = MAX_SKEW * jnp.tanh(parameters["skew"])
        return Warped(mean, scale, skew, damping * parameters["tilt"], jnp.asarray(Warped.tails, float))
    return StudentT(mean, scale) if family == "student_t" else Gaussian(mean, scale)
