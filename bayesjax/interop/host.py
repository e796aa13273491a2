"""A model whose functions are not written in JAX."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from bayesjax.core.boundary import entry_point
from bayesjax.core.model import Model, Params
from bayesjax.core.supports import Support
from bayesjax.numerics.array_packing import pack_array, unpack_array
from bayesjax.numerics.types import NumericArray, PyTree

type HostFunction = Callable[[PyTree, PyTree], float]
type ModelOption = Any
type _FlatDensity = Callable[[Model, Array], Array]

# A call into Python is budgeted like a compiled density of this many array elements.
_CALL_COST = 2**14


def from_numpy(
    params: Mapping[str, Support],
    log_prior: HostFunction,
    log_likelihood: HostFunction,
    data: PyTree = None,
    **options: ModelOption,
) -> Model:
    """A `Model` of plain Python functions: NumPy, SciPy or a compiled simulator. They need no gradient.

    Each is called with one set of parameters at a time, as NumPy values. Gradients are central
    differences, ``(f(x + h) - f(x - h)) / 2h``; no estimate depends on their accuracy. An arithmetic error
    or a ValueError counts as NaN, which is flagged if it occurs near the posterior.

    Args:
        params: As for `Model`.
        log_prior: ``(params, data) -> float``, normalised, on the constrained scale.
        log_likelihood: ``(params, data) -> float``, constants included. It must not be random.
        data: A pytree of numeric arrays. The functions may close over anything else.
        **options: `improper`, `dims` and `coords`, as for `Model`.

    Reference: Gronau, Singmann and Wagenmakers (2020), bridgesampling: an R package for estimating
    normalizing constants, Journal of Statistical Software 92.

    Examples:
        >>> bj.from_numpy({"x": bj.positive()}, lambda p, y: -p["x"], lambda p, y: np.log(p["x"]))
        Model(x: ())
    """
    model = HostModel(params, log_prior, log_likelihood, data, **options)
    example_params = _make_example_params(model)
    for name, function in (("log_prior", log_prior), ("log_likelihood", log_likelihood)):
        # Outside the callback, an exception in `function` keeps its type and traceback.
        with np.errstate(all="ignore"):
            value = function(example_params, model.data)
        if value is None or np.size(value) != 1:
            raise ValueError(f"{name} must return one number; got {value!r}")
    _check_broadcasting(log_likelihood, example_params, model.data)
    return HostModel(params, _Callback(log_prior), _Callback(log_likelihood), model.data, **options)


@jax.tree_util.register_pytree_node_class
class HostModel(Model):
    """A model whose functions JAX cannot trace or differentiate."""

    def free_log_prior(self, point: Array) -> Array:  # type: ignore[override]
        return _evaluate_with_differences(Model.free_log_prior, self, point)

    def log_density(self, point: Array) -> Array:  # type: ignore[override]
        return _evaluate_with_differences(Model.log_density, self, point)

    def _map_functions(self, transform: Callable[..., object]) -> Model:
        # Python runs the functions on every call, so there is no trace to keep or share.
        return self

    @property
    def footprint(self) -> int:
        return self.dim

    @property
    def cost(self) -> int:
        return _CALL_COST

    @property
    def gradient_call_count(self) -> int:
        return 2 * self.dim + 1


def _check_broadcasting(log_likelihood: HostFunction, params: Params, data: PyTree) -> None:
    """Raise if an (n, 1) column broadcasts against a vector: doubling the rows then quadruples the sum."""
    for path, column in jax.tree.leaves_with_path(data):
        if np.shape(column)[1:] != (1,) or (row_count := len(column)) < 2:
            continue
        doubled = jax.tree.map(
            lambda x, n=row_count: np.concatenate([x, x]) if x.shape[:1] == (n,) else x, data
        )
        try:
            with np.errstate(all="ignore"):
                ratio = log_likelihood(params, doubled) / log_likelihood(params, data)
        except ArithmeticError, IndexError, ValueError:
            continue
        if abs(ratio - 4) < 1e-9:
            raise ValueError(
                f"data{jax.tree_util.keystr(path)} has shape ({row_count}, 1) and broadcasts against a "
                f"vector, so log_likelihood sums {row_count} x {row_count} terms. Flatten it with ravel()"
            )


@entry_point
def _make_example_params(model: Model) -> Params:
    return jax.jit(Model.constrain)(model, np.sin(np.arange(1, model.dim + 1)) / 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate_with_differences(function: _FlatDensity, model: Model, point: Array) -> Array:
    return function(model, point)


@functools.partial(_evaluate_with_differences.defjvp, symbolic_zeros=True)
def _compute_difference_jvp(
    function: _FlatDensity, primals: tuple[Model, Array], tangents: PyTree
) -> tuple[Array, Array]:
    (model, point), (model_tangent, point_tangent) = primals, tangents
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(model_tangent)):
        raise ValueError("a model from from_numpy has no derivative in its data")
    steps = jnp.finfo(point.dtype).eps ** (1 / 3) * (jnp.abs(point) + 1e-3)
    points = point + jnp.vstack([0 * point, jnp.diag(steps), -jnp.diag(steps)])
    values = jax.vmap(function, (None, 0))(model, points)
    forward, backward = values[1:].reshape(2, -1)
    return values[0], (forward - backward) / (2 * steps) @ point_tangent


@dataclasses.dataclass(frozen=True)
class _Callback:
    """A Python function as a JAX function. Under vmap, one callback evaluates the whole batch."""

    function: HostFunction

    def __call__(self, params: Params, data: PyTree) -> Array:
        leaves, structure = jax.tree.flatten((params, data))
        arrays, float_dtype = [jnp.asarray(leaf) for leaf in leaves], np.dtype(jnp.result_type(float))
        types = [(array.shape, array.dtype) for array in arrays]

        def evaluate_batch(*buffers: np.ndarray) -> NumericArray:
            batch_shape = np.broadcast_shapes(*(buffer.shape[:-1] for buffer in buffers))
            columns = [
                np.broadcast_to(unpack_array(np.ascontiguousarray(buffer), shape, dtype), batch_shape + shape)
                for buffer, (shape, dtype) in zip(buffers, types, strict=True)
            ]
            # The parameters are copied, in case the function writes to them.
            columns[: len(params)] = map(np.array, columns[: len(params)])
            values = np.empty(batch_shape, float_dtype)
            with np.errstate(all="ignore"):
                for index in np.ndindex(batch_shape):
                    arguments = jax.tree.unflatten(structure, [column[index] for column in columns])
                    values[*index, None] = self._evaluate(*arguments)
            return pack_array(values).reshape(*batch_shape, len(template))

        template = pack_array(np.zeros((), float_dtype))
        buffer = jax.pure_callback(
            evaluate_batch, template, *map(pack_array, arrays), vmap_method="expand_dims"
        )
        return jnp.asarray(unpack_array(buffer, (), float_dtype))

    def _evaluate(self, params: PyTree, data: PyTree) -> float:
        try:
            return self.function(params, data)
        except ArithmeticError, ValueError:
            return np.nan
