"""Model probabilities from chains that jump between models."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from bayesjax.comparison.jump_kernel import JumpInfo, JumpState, ModelSpace
from bayesjax.comparison.jumps import Jumps
from bayesjax.comparison.moves import Move, build_directed_moves, check_inverses
from bayesjax.comparison.table import check_same_improper_priors, compute_log_model_prior
from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import MAX_ROUNDING, Evidence, compute_rounding_error
from bayesjax.core.inputs import check_key, check_positive
from bayesjax.core.labeled_inputs import UserInput
from bayesjax.core.model import Model, Params
from bayesjax.core.observations import check_same_observations
from bayesjax.core.prior_mass import needs_normalization
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.chains import MAX_CHAIN_STDERR, get_chain_progress, run_chain
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance
from bayesjax.engine.thresholds import exceeds_significantly
from bayesjax.estimators.evidence_builder import constrain_chains
from bayesjax.estimators.prior_normalization import estimate_log_prior_mass
from bayesjax.numerics import variates
from bayesjax.numerics.control import copy_to_host, get_array_module, is_tracing
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real
from bayesjax.planning.independence_proposal import IndependenceProposalFit, fit_independence_proposal

_CHAIN_COUNT = 32
_STEPS_PER_MODEL = 256
_STEPS_PER_DRAW = 4
_MAX_MODEL_COUNT = 1024
# Each model must be entered this many times, and by this fraction of the chains.
_MIN_ENTRY_COUNT, _MIN_ENTERED_FRACTION = 200, 0.75


class _Run(NamedTuple):
    """The chains so far.

    Attributes:
        transitions: For each chain, source and target, the summed acceptance probability and the proposals.
        entry_counts: For each chain, the number of switches into each model.
        model_indices: The model of each of the last iteration's draws.
        points: Those draws.
        result: `log_z` has each model's log evidence up to a shared constant, and `stderr` is the largest
            error of a difference.
        covariance: The covariance of `result.log_z`.
    """

    states: JumpState
    transitions: NumericArray
    entry_counts: NumericArray
    model_indices: NumericArray
    points: NumericArray
    step_count: Real
    result: MethodResult
    covariance: NumericArray


@entry_point
def reversible_jump[Name: Hashable](
    key: Array,
    models: Mapping[Name, Model],
    moves: Sequence[Move] | None = None,
    *,
    prior: UserInput = None,
    proposals: Mapping[Name, Proposal] | None = None,
    tol: float = 0.005,
    max_steps: float | None = None,
) -> Jumps:
    """Model probabilities, ``P(m | y) proportional to P(m) Z_m``, from chains that move between models.

    With no `moves`, a jump draws the new parameters from the target model's variational fit. The chains run
    under weights that make them visit all models about equally, so an improbable model also gets draws and an
    accurate Bayes factor; the weights are then divided out. The estimate is the stationary distribution of
    the index chain's mean acceptance probabilities, with a jackknife error over 32 chains.

    Args:
        key: A PRNG key.
        models: From 2 to 1,024 models by name, of any dimensions.
        moves: `Move` objects that connect all the models, to use instead of the fits.
        prior: Prior model probabilities, as for `compare`; None is uniform.
        proposals: Fits by model name, to use instead of the automatic ones.
        tol: The standard error to reach in every log Bayes factor.
        max_steps: The limit on the steps of all chains together; by default, some tens of seconds.

    References: Green (1995), Biometrika 82; Bartolucci, Scaccia and Mira (2006), Efficient Bayes factor
    estimation from the reversible jump output, Biometrika 93.

    Examples:
        >>> def compute_log_density(x):
        ...     return -0.5 * x @ x
        >>> models = {dim: bj.Model.from_log_density(compute_log_density, np.zeros(dim)) for dim in (1, 2)}
        >>> fits = {dim: bj.variational.StudentT(np.zeros(dim), np.ones(dim)) for dim in models}
        >>> result = bj.reversible_jump(jax.random.key(0), models, proposals=fits)
        >>> round(float(result.log_bayes_factor(2, 1).value), 1)  # log sqrt(2 pi)
        0.9
    """
    check_key(key)
    _check_models(models, proposals)
    names, tol, xp = tuple(models), check_positive(tol, "tol"), get_array_module()
    log_prior = compute_log_model_prior(prior, names)
    max_steps = None if max_steps is None else check_positive(max_steps, "max_steps")
    constant_models = tuple(lax.stop_gradient(model) if is_tracing() else model for model in models.values())
    directed_moves = (
        () if moves is None else build_directed_moves(moves, dict(zip(names, constant_models, strict=True)))
    )
    fits = [
        _fit_proposal(jax.random.fold_in(key, index), name, models[name], (proposals or {}).get(name))
        for index, name in enumerate(names, 1)
    ]
    space = ModelSpace.create(constant_models, fits, directed_moves)
    setup_status = get_first_failure(
        (bool(directed_moves) and check_inverses(key, directed_moves, space.pools), Status.INVALID_INPUT),
        *((~fit.pilot.is_ok, fit.pilot.status) for fit in fits),
    )
    is_setup_ok = xp.equal(setup_status, int(Status.OK))

    device_space = space if is_tracing() else jax.device_put(space)
    run = run_until_tolerance(
        lambda run: copy_to_host(_run_iteration(key, device_space, is_setup_ok, run)),
        _initialize_run(space),
        StoppingCriteria(tol, _choose_max_steps(space) if max_steps is None else max_steps),
    )
    result = run.result
    # The pilots are independent of the chains, and must differ from them by one constant.
    differences = result.log_z - space.log_offsets
    stderr = xp.hypot(result.stderr, xp.stack([fit.pilot.stderr for fit in fits]).max())
    log_masses, mass_variances, mass_status = _estimate_prior_masses(key, constant_models, tol)
    status = get_first_failure(
        (~is_setup_ok, setup_status),
        (~result.is_ok, result.status),
        (compute_rounding_error(result.log_z).max() > MAX_ROUNDING, Status.ROUNDING),
        (exceeds_significantly(differences.max(), stderr, differences.min(), stderr), Status.DISAGREEMENT),
        (mass_status != int(Status.OK), mass_status),
        (result.stderr > tol, Status.IMPRECISE),
    )
    return Jumps(
        names,
        log_prior,
        result.log_z - log_masses,
        run.covariance + xp.diag(mass_variances),
        run.entry_counts.sum(),
        run.model_indices,
        run.points,
        Partial(_unpad_draws, constant_models),
        status,
        labels=tuple(model.labels for model in models.values()),
    )


def _check_models(models: object, proposals: object) -> None:
    if not isinstance(models, Mapping) or not 2 <= len(models) <= _MAX_MODEL_COUNT:
        raise ValueError(f"models must be a dict of 2 to {_MAX_MODEL_COUNT} models by name")
    for name, model in models.items():
        if not isinstance(model, Model):
            raise ValueError(f"models[{name!r}] must be a bayesjax Model; got {type(model).__name__}")
    check_same_observations(models)
    check_same_improper_priors(models)
    if proposals is not None and (not isinstance(proposals, Mapping) or not set(proposals) <= set(models)):
        raise ValueError(f"proposals must be a dict whose names are among {list(models)}")


def _fit_proposal(
    key: Array, name: Hashable, model: Model, proposal: Proposal | None
) -> IndependenceProposalFit:
    try:
        return fit_independence_proposal(key, model, proposal)
    except ValueError as error:
        raise ValueError(f"models[{name!r}]: {error}") from error


def _estimate_prior_masses(
    key: Array, models: Sequence[Model], tol: Real
) -> tuple[NumericArray, NumericArray, Integer]:
    """Return the log mass by which to divide each model's prior, that estimate's variance, and one status."""
    xp, unit_mass = get_array_module(), Evidence.of(0.0, 0.0, int(Status.OK), "exact")
    masses = [
        estimate_log_prior_mass(jax.random.fold_in(key, len(models) + 1 + index), model, tol / 5)
        if needs_normalization(model)
        else unit_mass
        for index, model in enumerate(models)
    ]
    return (
        xp.stack([mass.raw_log_z for mass in masses]),
        xp.stack([mass.stderr for mass in masses]) ** 2,
        get_first_failure(*((~mass.reliable, mass.status) for mass in masses)),
    )


def _choose_max_steps(space: ModelSpace) -> float:
    proposal_cost = 40 * space.noise_dim * len(space.stacks) + 200 * len(space.moves)
    return 2e9 / (space.peak_element_count + proposal_cost + 100)


def _count_iteration_steps(space: ModelSpace) -> int:
    return _STEPS_PER_MODEL * min(space.model_count, 16)


def _initialize_run(space: ModelSpace) -> _Run:
    """Divide the chains among the models. They start at posterior points, and so need no warm-up."""
    real, integer, count = jnp.result_type(float), jnp.result_type(int), space.model_count
    chain_indices = np.arange(_CHAIN_COUNT, dtype=integer)
    model_indices, unevaluated = chain_indices * count // _CHAIN_COUNT, np.full(_CHAIN_COUNT, -np.inf, real)
    draws_shape = (_CHAIN_COUNT, _count_iteration_steps(space) // _STEPS_PER_DRAW)
    return _Run(
        states=JumpState(model_indices, space.pools[model_indices, chain_indices], unevaluated, unevaluated),
        transitions=np.zeros((_CHAIN_COUNT, count, count, 2), real),
        entry_counts=np.zeros((_CHAIN_COUNT, count), integer),
        model_indices=np.zeros(draws_shape, integer),
        points=np.zeros((*draws_shape, space.pools.shape[2]), real),
        step_count=np.zeros((), real),
        result=cast_dtypes(MethodResult(np.zeros(count), np.nan)),
        covariance=np.zeros((count, count), real),
    )


@jax.jit
def _run_iteration(key: Array, space: ModelSpace, is_setup_ok: Boolean, old: _Run) -> tuple[_Run, Progress]:
    length = _count_iteration_steps(space)

    def advance_chain(inputs: tuple[Array, JumpState]) -> tuple[JumpState, tuple[JumpState, JumpInfo]]:
        key, state = inputs
        return run_chain(key, space.run_step, state, length, lambda state, info: (state, info))

    inputs = variates.split(variates.fold_in(key, old.step_count // length), _CHAIN_COUNT), old.states
    # Under vmap every chain evaluates every structure; in sequence, each evaluates only its current model.
    is_sequential = space.peak_element_count > 1000 and jax.default_backend() == "cpu"
    states, (path, info) = (
        lax.map(advance_chain, inputs) if is_sequential else jax.vmap(advance_chain)(inputs)
    )
    chain_indices = jnp.arange(_CHAIN_COUNT)[:, None]
    increments = jnp.stack([info.acceptance, jnp.ones_like(info.acceptance)], -1)
    transitions = jnp.asarray(old.transitions).at[chain_indices, info.source, info.target].add(increments)
    is_switch = path.model_index != info.source
    entry_counts = jnp.asarray(old.entry_counts).at[chain_indices, path.model_index].add(is_switch)

    log_z, covariance = _estimate_log_evidences(space, transitions)
    variances = jnp.diagonal(covariance)
    stderr = jnp.sqrt(jnp.max(variances + variances[:, None] - 2 * covariance))
    is_visited = (jnp.mean(entry_counts > 0, 0) >= _MIN_ENTERED_FRACTION) & (
        entry_counts.sum(0) >= _MIN_ENTRY_COUNT
    )
    status = get_first_failure(
        (info.is_invalid.any(), Status.NAN_DENSITY),
        (~(is_visited.all() & (stderr < MAX_CHAIN_STDERR)), Status.NOT_CONVERGED),
    )
    result, step_count = (
        cast_dtypes(MethodResult(log_z, stderr, status)),
        old.step_count + length * _CHAIN_COUNT,
    )
    draws = path.model_index[:, ::_STEPS_PER_DRAW], path.point[:, ::_STEPS_PER_DRAW]
    new = _Run(states, transitions, entry_counts, *draws, step_count, result, covariance)
    return new, get_chain_progress(result, step_count, length * _CHAIN_COUNT, is_setup_ok)


def _estimate_log_evidences(space: ModelSpace, transitions: Array) -> tuple[Array, Array]:
    """Return the log evidences up to a shared constant, and their jackknife covariance over chains."""

    def compute_log_stationary(totals: Array) -> Array:
        accepted, proposed = totals[..., 0], totals[..., 1]
        rates = jnp.where(
            (proposed > 0) & (proposed.T > 0), space.jump_probabilities * accepted / proposed, 0
        )
        generator = (rates - jnp.diag(rates.sum(1))) / rates.max()
        return jnp.log(jnp.linalg.solve(generator.T + 1, jnp.ones(len(rates))))

    totals = transitions.sum(0)
    log_probabilities = lax.map(compute_log_stationary, jnp.concatenate([totals[None], totals - transitions]))
    deviations = log_probabilities[1:] - log_probabilities[1:].mean(0)
    covariance = deviations.T @ deviations * (_CHAIN_COUNT - 1) / _CHAIN_COUNT
    log_z = log_probabilities[0] + np.log(space.model_count) + space.log_offsets
    return log_z, covariance + jnp.diag(compute_rounding_error(space.log_offsets) ** 2)


@entry_point
def _unpad_draws(models: tuple[Model, ...], index: int, points: Array) -> Params:
    model = models[index]
    values = constrain_chains(model, points[..., : model.dim])
    return {name: values[name] for name in model.params}
