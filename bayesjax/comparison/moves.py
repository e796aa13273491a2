"""Jumps between two models, written as a bijection with auxiliary draws."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from bayesjax.core.extras import ExternalObject
from bayesjax.core.inputs import as_data, check_count
from bayesjax.core.model import Model, Params
from bayesjax.core.supports import Support, real
from bayesjax.numerics import variates
from bayesjax.numerics.control import copy_to_host, is_tracing
from bayesjax.numerics.normal import standard_normal_log_prob
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.shared_programs import trace_function
from bayesjax.numerics.types import Boolean, NumericArray, Real
from bayesjax.samplers.gibbs_blocks import conform_values

type MoveFunction = Callable[[Params, Array | None], Params | tuple[Params, Array | None]]


@dataclasses.dataclass(frozen=True)
class Move:
    """A bijection ``(theta, u) <-> (theta', u')`` between two models, each with its auxiliary draws.

    A jump is accepted with probability ``min(1, p(theta') q'(u') |J| / (p(theta) q(u)))``, where p is prior
    times likelihood. The Jacobian J comes from automatic differentiation. A jump that leaves a support is
    rejected.

    Args:
        source: The name of one model.
        target: The name of the second model.
        forward: ``(params, u) -> (params', u')``, on the constrained scale. Where there are no auxiliary
            draws, u is None, and the function may return the parameters alone.
        backward: The inverse of `forward`.
        auxiliary: The distribution of u: a NumPyro distribution, or a count of standard normal variables.
        reverse_auxiliary: The distribution of u'.

    Reference: Green (1995), Reversible jump Markov chain Monte Carlo computation and Bayesian model
    determination, Biometrika 82.

    Examples:
        >>> split = bj.Move(
        ...     "common",
        ...     "separate",
        ...     forward=lambda params, u: {"means": params["mean"] + jnp.array([-1, 1]) * u[0]},
        ...     backward=lambda params, _: ({"mean": params["means"].mean()}, jnp.diff(params["means"]) / 2),
        ...     auxiliary=1,
        ... )
    """

    source: Hashable
    target: Hashable
    forward: MoveFunction
    backward: MoveFunction
    auxiliary: ExternalObject | int = 0
    reverse_auxiliary: ExternalObject | int = 0


@frozen
class _ExtendedSpace:
    """A model's parameters and its auxiliary variables, as one unconstrained vector.

    Attributes:
        support: The support of the auxiliary variables, or None if there are none.
        distribution: Their distribution, or None for the standard normal.
    """

    model: Model
    support: Support | None
    distribution: ExternalObject | None

    @property
    def dim(self) -> int:
        return self.model.dim + (0 if self.support is None else self.support.size)

    def extend_point(self, key: Array, padded: Array) -> Array:
        """Return the model's coordinates of `padded`, followed by a draw of the auxiliary variables."""
        point, distribution = padded[: self.model.dim], self.distribution
        if self.support is None:
            return point
        value = variates.normal(key, self.support.size) if distribution is None else distribution.sample(key)
        return jnp.append(point, self.support.unconstrain(value, {}, None))

    def unpack_vector(self, vector: Array) -> tuple[Params, Array | None, Real]:
        """Return the parameters, the auxiliary variables, and the latter's unconstrained log density."""
        params, distribution = self.model.constrain(vector[: self.model.dim]), self.distribution
        if self.support is None:
            return params, None, 0.0
        value, log_jacobian = self.support.constrain(vector[self.model.dim :], {}, None)
        log_prob = standard_normal_log_prob(value) if distribution is None else distribution.log_prob(value)
        return params, value, jnp.sum(log_prob) + log_jacobian

    def pack_output(self, output: object, label: str) -> Array:
        """Return the vector for the output of a user's function, which `label` names in errors."""
        params, value = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
        point = self.model.unconstrain(conform_values(self.model, params, self.model.params, label))
        shape = (0,) if self.support is None else self.support.shape
        value = jnp.asarray(() if value is None else value, float)
        if value.size != np.prod(shape):
            raise ValueError(f"{label} must return {int(np.prod(shape))} auxiliary values; got {value.size}")
        if self.support is None:
            return point
        return jnp.append(point, self.support.unconstrain(value.reshape(shape), {}, None))

    def trace_map(self, function: MoveFunction) -> Partial:
        """Trace a user's map from this space, with the current values of its free variables."""
        examples = jax.eval_shape(lambda vector: self.unpack_vector(vector)[:2], np.zeros(self.dim))
        return trace_function(Partial(function), *examples)


@frozen
class DirectedMove:
    """One direction of a `Move`, between the models at the indices `source` and `target`."""

    source: int = static()
    target: int = static()
    label: str = static()
    domain: _ExtendedSpace
    codomain: _ExtendedSpace
    function: Partial

    def map_vector(self, vector: Array) -> Array:
        """Apply the bijection in unconstrained coordinates."""
        return self.codomain.pack_output(self.function(*self.domain.unpack_vector(vector)[:2]), self.label)

    def propose(self, key: Array, padded: Array) -> tuple[Array, Array]:
        """Return the new padded point and ``log(q'(u') |J| / q(u))``, which is -inf outside a support."""
        before, dim = self.domain.extend_point(key, padded), self.codomain.model.dim
        after, log_jacobian = (
            self.map_vector(before),
            jnp.linalg.slogdet(jax.jacfwd(self.map_vector)(before))[1],
        )
        log_ratio = (
            self.codomain.unpack_vector(after)[2] - self.domain.unpack_vector(before)[2] + log_jacobian
        )
        point = jnp.zeros_like(padded).at[:dim].set(after[:dim])
        return point, jnp.where(jnp.isfinite(after).all(), log_ratio, -jnp.inf)


def build_directed_moves(moves: Sequence[Move], models: Mapping[Hashable, Model]) -> tuple[DirectedMove, ...]:
    """Return each move forward and then backward, after checking names, dimensions and connectivity."""
    if not isinstance(moves, list | tuple) or not all(isinstance(move, Move) for move in moves):
        raise ValueError("moves must be a list of bj.Move")
    names, directed_moves = list(models), []
    for move in moves:
        label = f"the move from {move.source!r} to {move.target!r}"
        if move.source not in models or move.target not in models or move.source == move.target:
            raise ValueError(f"{label} must connect two different models among {names}")
        if not callable(move.forward) or not callable(move.backward):
            raise ValueError(f"forward and backward of {label} must be functions")
        domain = _build_space(models[move.source], move.auxiliary, f"auxiliary of {label}")
        codomain = _build_space(models[move.target], move.reverse_auxiliary, f"reverse_auxiliary of {label}")
        if domain.dim != codomain.dim:
            sums = (f"{space.model.dim} + {space.dim - space.model.dim}" for space in (domain, codomain))
            raise ValueError(
                f"the dimensions of {label} do not match: "
                f"parameters plus auxiliary draws are {' and '.join(sums)}"
            )
        source, target = names.index(move.source), names.index(move.target)
        forward, backward = domain.trace_map(move.forward), codomain.trace_map(move.backward)
        directed_moves.append(DirectedMove(source, target, f"forward of {label}", domain, codomain, forward))
        directed_moves.append(
            DirectedMove(target, source, f"backward of {label}", codomain, domain, backward)
        )
    reachable = {0}
    for _ in names:
        reachable |= {move.target for move in directed_moves if move.source in reachable}
    if unreachable := [name for index, name in enumerate(names) if index not in reachable]:
        raise ValueError(f"no sequence of moves leads from {names[0]!r} to {unreachable}")
    for directed_move in directed_moves:
        jax.eval_shape(directed_move.map_vector, np.zeros(directed_move.domain.dim))
    return tuple(directed_moves)


def check_inverses(key: Array, moves: tuple[DirectedMove, ...], pools: NumericArray) -> Boolean:
    """Return whether a round trip changes posterior points. Outside a trace that raises ValueError."""
    has_failed = copy_to_host(_find_failed_round_trips(key, moves, pools))
    if not is_tracing() and has_failed.any():
        raise ValueError(f"{moves[int(has_failed.argmax()) ^ 1].label} is not the inverse of its reverse")
    return has_failed.any()


@jax.jit
def _find_failed_round_trips(key: Array, moves: tuple[DirectedMove, ...], pools: Array) -> Array:
    def is_changed(index: int, key: Array, padded: Array) -> Array:
        before = moves[index].domain.extend_point(key, padded)
        after = moves[index].map_vector(before)
        tolerance = np.cbrt(jnp.finfo(before.dtype).eps) * (1 + jnp.abs(before))
        return jnp.isfinite(after).all() & ~jnp.all(
            jnp.abs(moves[index ^ 1].map_vector(after) - before) < tolerance
        )

    keys, are_changed = variates.split(key, pools.shape[1]), jax.vmap(is_changed, (None, 0, 0))
    # Rounding at the boundary of a support may change one or two points.
    return jnp.stack([are_changed(i, keys, pools[move.source]).sum() > 2 for i, move in enumerate(moves)])


def _build_space(model: Model, auxiliary: ExternalObject, name: str) -> _ExtendedSpace:
    if auxiliary is None or isinstance(auxiliary, numbers.Real):
        count = check_count(auxiliary or 0, name, 0)
        return _ExtendedSpace(model, real(count) if count else None, None)
    if not hasattr(auxiliary, "support") or auxiliary.is_discrete:
        raise ValueError(f"{name} must be a count or a continuous NumPyro distribution; got {auxiliary!r}")
    return _ExtendedSpace(model, Support.of(auxiliary.support, auxiliary.shape()), as_data(auxiliary, name))
