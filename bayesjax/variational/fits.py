"""Fits of a proposal to a model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point, retraces_model
from bayesjax.core.density import Density
from bayesjax.core.inputs import check_choice, check_count
from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.core.prior_mass import needs_normalization
from bayesjax.core.prior_scan import PriorScan, check_model, compute_prior_mass, scan_prior
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import check_finite_start
from bayesjax.numerics import sobol
from bayesjax.numerics.control import copy_to_host, is_concrete
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Integer, NumericArray
from bayesjax.proposals.gaussian import Gaussian
from bayesjax.proposals.hierarchical import Hierarchical
from bayesjax.proposals.mixture import Defensive, Mixture
from bayesjax.proposals.prior import Prior
from bayesjax.search.marginal_search import fit_marginal
from bayesjax.search.mode_search import check_mode_search, find_model_modes, refine_modes
from bayesjax.search.structure_detection import detect_structure
from bayesjax.variational import training
from bayesjax.variational.families import DIAGONAL_FAMILIES, FAMILIES, parametrize
from bayesjax.variational.minibatch import Minibatches

_OBJECTIVES = {"elbo": training.make_elbo_loss, "mass_covering": training.make_cross_entropy_loss}
_MAX_DIM_FOR_MODES = 256


@frozen
class Fit(Proposal):
    """A fitted proposal, which any estimator takes as it is.

    Attributes:
        proposal: The member of the family, with its parameters.
        elbo: ``E_q[log p(y, theta) - log q(theta)]``, which is log Z minus KL(q, posterior).
        elbo_stderr: Its standard error.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> bj.variational.laplace(jax.random.key(0), model).proposal.scale.round(2) + 0
        array([[1., 0.],
               [0., 1.]])
    """

    proposal: Proposal
    elbo: Array
    elbo_stderr: Array

    @property
    def dim(self) -> int:
        return self.proposal.dim

    @property
    def noise_dim(self) -> int:
        return self.proposal.noise_dim

    def transform(self, noise: Array) -> tuple[Array, Array]:
        return self.proposal.transform(noise)

    def log_prob(self, point: Array) -> Array:
        return self.proposal.log_prob(point)


@entry_point
def laplace(key: Array, model: Model) -> Fit:
    """The Gaussian ``N(mode, inverse of minus the Hessian)`` at the mode with the most mass.

    Reference: Tierney and Kadane (1986), Accurate approximations for posterior moments and marginal
    densities, JASA 81.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> round(float(bj.variational.laplace(jax.random.key(0), model).elbo), 3)
        1.838
    """
    modes = find_exact_modes(key, model)
    return attach_elbo(key, model, Gaussian(modes.position[0], modes.scale[0]))


@entry_point
@retraces_model
def fit(
    key: Array,
    model: Model,
    family: str = "full_rank",
    *,
    objective: str = "elbo",
    num_components: int = 1,
    rank: int = 5,
    prior_share: float = 0.0,
    optimizer: training.Optimizer | None = None,
    num_steps: int = 1000,
    batch_size: int = 64,
    minibatch: int | None = None,
) -> Fit:
    """Fit a family to a posterior, starting from its modes.

    Args:
        key: A PRNG key.
        model: The model.
        family: "mean_field", "full_rank", "student_t", "low_rank", "warped", "flow" or "hierarchical".
        objective: "elbo" minimises KL(q, posterior) and tends to be too narrow. "mass_covering" minimises
            KL(posterior, q), which suits importance sampling.
        num_components: More than one gives a `Mixture`, whose components start at the modes in turn.
        rank: The rank of "low_rank".
        prior_share: The weight of the prior in a `Defensive` mixture with the fit.
        optimizer: Any optax optimiser. The parameters are scaled to be of order one. By default, Adam.
        num_steps: Optimiser steps.
        batch_size: Draws per step.
        minibatch: Rows per step, for a likelihood that sums over the rows of a large data set. A few passes
            over all rows locate the mode, and the ELBO reported is that of all rows.

    Reference: Kucukelbir, Tran, Ranganath, Gelman and Blei (2017), Automatic differentiation variational
    inference, JMLR 18.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> round(float(bj.variational.fit(jax.random.key(0), model, "mean_field").elbo), 2)
        1.84
    """
    prior_scan = check_model(key, model)
    check_choice(family, (*FAMILIES, "hierarchical"), "family")
    check_choice(objective, tuple(_OBJECTIVES), "objective")
    if not 0 <= prior_share < 1:
        raise ValueError(f"prior_share must be at least 0 and below 1; got {prior_share}")
    if not model.differentiable:
        raise ValueError("model has no gradient; use fit_to_draws, with draws from bj.evidence or bj.smc")
    component_count = check_count(num_components, "num_components")
    batch_size = 2 * (check_count(batch_size, "batch_size", 2) // 2)
    settings = (
        objective,
        check_count(rank, "rank"),
        optimizer,
        check_count(num_steps, "num_steps"),
        batch_size,
    )

    if minibatch is not None and (family == "hierarchical" or objective != "elbo"):
        raise ValueError(
            "minibatch requires objective='elbo' and a family other than 'hierarchical'; "
            f"got objective={objective!r} and family={family!r}"
        )
    hyperparameters = _find_hyperparameters(key, model) if family == "hierarchical" else None
    model = jax.lax.stop_gradient(model)
    minibatches = None if minibatch is None else Minibatches.from_model(model, prior_scan, minibatch)

    if hyperparameters is not None:
        marginal, modes = fit_marginal(key, model, prior_scan, hyperparameters)
        initial_fit = _build_initial_fit(key, modes, component_count, is_diagonal=False)
        hyperparameter_proposal = _train_family(key, marginal, initial_fit, "warped", *settings)
        proposal: Proposal = Hierarchical(marginal, hyperparameter_proposal)
    else:
        is_diagonal = family in DIAGONAL_FAMILIES
        if is_diagonal and model.dim > _MAX_DIM_FOR_MODES:
            prior_fit = Gaussian(prior_scan.centre[None], jnp.minimum(prior_scan.scale, 1)[None])
            initial_fit = _assign_components(key, prior_fit, 1, component_count)
        else:
            search_model = model if minibatches is None else minibatches.sample_pilot_model(key)
            modes = _find_checked_modes(key, search_model, prior_scan)
            if minibatches is not None:
                minibatches, modes = minibatches.anchor_at_mode(modes)
            modes = _replace_failed_modes(modes, prior_scan)
            initial_fit = _build_initial_fit(key, modes, component_count, is_diagonal)
        proposal = _train_family(key, minibatches or model, initial_fit, family, *settings)
    proposal = Defensive(proposal, Prior(model), prior_share) if prior_share else proposal
    return attach_elbo(key, model, proposal, 64 if minibatches is None else 2)


def _find_checked_modes(key: Array, model: Model, prior_scan: PriorScan) -> Modes:
    """Return the modes of a model that must have a gradient and a finite point."""
    check_mode_search(model)
    modes = copy_to_host(find_model_modes(key, jax.lax.stop_gradient(model), prior_scan))
    check_finite_start(modes.status)
    return modes


def find_exact_modes(key: Array, model: Model) -> Modes:
    """Return the modes, with exact Hessians."""
    modes = _find_checked_modes(key, model, check_model(key, model))
    return copy_to_host(refine_modes(jax.lax.stop_gradient(model), modes))


def _find_hyperparameters(key: Array, model: Model) -> NumericArray:
    """Return those that the model declares, or else detect them, in a trace at trace time."""
    structure = model.structure
    if not structure.is_complete:
        if not is_concrete(model):
            raise ValueError(
                "family='hierarchical' detects the structure from concrete data, but the model is traced; "
                "close over the model, or call fit outside jit, vmap and grad"
            )
        with jax.core.eval_context():
            key = key if is_concrete(key) else jax.random.key(0)
            structure = detect_structure(key, model, scan_prior(model), structure)[0]
    hyperparameters = structure.hyperparameters if structure.has_independent_effects else None
    if hyperparameters is None or not len(hyperparameters):
        raise ValueError(
            "model is not hierarchical: family='hierarchical' requires a few hyperparameters, given which "
            "the other coordinates are independent"
        )
    return hyperparameters


@jax.jit
def _replace_failed_modes(modes: Modes, prior_scan: PriorScan) -> Modes:
    """Start from the prior's centre if the search found no mode, as in a funnel, or reached its limit."""
    has_failed = (modes.hit_count[0] == 0) | (modes.mode_count == len(modes.hit_count))
    position = jnp.where(has_failed, prior_scan.centre, modes.position)
    return modes._replace(
        position=position,
        scale=jnp.where(has_failed, jnp.diag(jnp.minimum(prior_scan.scale, 1)), modes.scale),
    )


@jax.jit(static_argnums=(2, 3))
def _build_initial_fit(
    key: Array, modes: Modes, component_count: int, is_diagonal: bool
) -> Gaussian | Mixture:
    # The conditional scales are the mean-field optimum of a Gaussian.
    scale = 1 / jnp.linalg.norm(jnp.linalg.inv(modes.scale), axis=1) if is_diagonal else modes.scale
    return _assign_components(key, Gaussian(modes.position, scale), modes.mode_count, component_count)


def _assign_components(
    key: Array, mode_fits: Gaussian, mode_count: Integer, component_count: int
) -> Gaussian | Mixture:
    """Assign components to the modes in turn. Jitter breaks the symmetry of those that share a mode."""
    mode_indices, dim = np.arange(component_count) % mode_count, mode_fits.dim
    components = jax.tree.map(lambda leaf: jnp.asarray(leaf)[mode_indices], mode_fits)
    if component_count == 1:
        return jax.tree.map(lambda leaf: leaf[0], components)
    noise = sobol.normal(key, component_count, dim, num_replicates=1)[0]
    means = jax.vmap(Gaussian.unwhiten)(components, noise * (component_count > mode_count) / np.sqrt(dim))
    return Mixture(jnp.zeros(component_count), Gaussian(means, components.scale))


@jax.jit(static_argnums=(3, 4, 5, 6, 7, 8))
def _train_family(
    key: Array,
    density: Density | Minibatches,
    initial_fit: Gaussian | Mixture,
    family: str,
    objective: str,
    rank: int,
    optimizer: training.Optimizer | None,
    num_steps: int,
    batch_size: int,
) -> Proposal:
    initial_parameters, build_proposal = parametrize(key, family, initial_fit, rank)

    def compute_loss(proposal: Proposal, seed: Array) -> Array:
        target = density.sample_density(seed) if isinstance(density, Minibatches) else density
        return _OBJECTIVES[objective](target, batch_size)(proposal, seed)

    return training.train_proposal(
        key, compute_loss, build_proposal, initial_parameters, optimizer, num_steps
    )


def attach_elbo(key: Array, model: Model, proposal: Proposal, replicate_size: int = 64) -> Fit:
    """Return the proposal with its ELBO, from `replicate_size` points in each Sobol replicate."""
    result = _estimate_elbo(key, model, proposal, replicate_size)
    if not needs_normalization(model):
        return result
    mass = compute_prior_mass(model).log_mass
    elbo = result.elbo - (mass.value if mass.stderr < np.inf else np.nan)
    return dataclasses.replace(result, elbo=elbo, elbo_stderr=jnp.hypot(result.elbo_stderr, mass.stderr))


@jax.jit(static_argnums=3)
def _estimate_elbo(key: Array, model: Model, proposal: Proposal, replicate_size: int) -> Fit:
    noise = sobol.antithetic_normal(sobol.derive_seed(key, 60), replicate_size, proposal.noise_dim)
    means = jnp.mean(model.weigh(proposal, noise).log_weights, 1)
    return Fit(proposal, jnp.mean(means), jnp.std(means, ddof=1) / np.sqrt(len(means)))
