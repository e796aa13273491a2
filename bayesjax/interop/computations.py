"""The outputs of a traced model, each with the parameters and arrays that it depends on."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from bayesjax.core.model import Params
from bayesjax.core.supports import Support
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.types import NumericArray, PyTree, Real

type _Atom = Any
"""A variable or literal of a jaxpr. JAX's own types omit the shape and dtype of its `aval`."""
type ValueSet = frozenset[float] | None
"""The values that an array's elements can take; None if unknown."""

_MAX_EAGER_EQUATIONS = 12
_MAX_VALUE_COUNT = 8
# A log density at or below this represents zero density, as in `where(condition, 0, -1e10)`.
_MAX_EXCLUDED_LOG_DENSITY = -100.0
_REARRANGEMENTS = frozenset(
    ["broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reduce_min", "reshape", "squeeze"]
)
_ARITHMETIC: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_ARITHMETIC |= {"log": np.log, "log1p": np.log1p, "min": np.minimum, "max": np.maximum}


@dataclasses.dataclass(frozen=True, eq=False)
class Computation:
    """The part of a trace that computes some of its outputs from constants, parameters and data."""

    jaxpr: Jaxpr
    constants: list[NumericArray]
    parameters: tuple[str, ...]
    data_indices: tuple[int, ...]
    build_outputs: Callable[[list[np.ndarray]], PyTree]

    def get_arrays(self, data: PyTree) -> list[NumericArray]:
        """Return the constants and the leaves of `data` that the outputs depend on."""
        leaves = jax.tree.leaves(data)
        return [*self.constants, *(leaves[index] for index in self.data_indices)]

    def evaluate(self, data: PyTree, params: Mapping[str, Array] = frozendict()) -> PyTree:
        """Return the outputs as NumPy arrays. `params` needs only the names in `parameters`."""
        arrays = self.get_arrays(data)
        arrays[len(self.constants) : len(self.constants)] = [params[name] for name in self.parameters]
        with jax.core.eval_context():
            return self.build_outputs([np.asarray(output) for output in self._evaluator(*arrays)])

    @functools.cached_property
    def _evaluator(self) -> Callable[..., list[Array]]:
        function = functools.partial(jax.core.eval_jaxpr, self.jaxpr, ())
        # JAX caches the code of single operations across traces, so short ones compile only once.
        return jax.jit(function) if len(self.jaxpr.eqns) > _MAX_EAGER_EQUATIONS else function

    def reduces_data(self) -> bool:
        """Whether an operation on the data, without parameters, returns fewer elements than it reads."""
        first_data_index = len(self.constants) + len(self.parameters)
        from_params = set(self.jaxpr.invars[len(self.constants) : first_data_index])
        from_data = set(self.jaxpr.invars[first_data_index:])
        for equation in self.jaxpr.eqns:
            operands = {variable for variable in equation.invars if not isinstance(variable, Literal)}
            if operands & from_params:
                from_params.update(equation.outvars)
            elif sources := operands & from_data:
                from_data.update(equation.outvars)
                if min(map(_get_size, equation.outvars), default=0) < max(map(_get_size, sources)):
                    return True
        return False

    def is_indicator(self) -> bool:
        """Whether the one output is the log of an indicator function: 0 or -inf for all inputs."""
        inputs = [_list_values(constant) for constant in self.constants]
        (values,) = _propagate_values(self.jaxpr, inputs + [None] * (len(self.jaxpr.invars) - len(inputs)))
        return _is_log_indicator(values) and values != {0.0}


class OutputTrace:
    """A function ``(params, data) -> pytree``, traced once.

    Attributes:
        outputs: The function's result with an index in place of each array. Pass any part of it to `select`.
    """

    def __init__(
        self,
        function: Callable[[Params, PyTree], PyTree],
        shapes: Mapping[str, tuple[int, ...]],
        data: PyTree,
    ) -> None:
        params = {name: jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for name, shape in shapes.items()}
        # A new function object, since JAX would otherwise reuse a trace that read older global values.
        self._traced, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(params, data)
        leaves, structure = jax.tree.flatten(result)
        self._parameter_names = sorted(shapes)
        self.outputs = jax.tree.unflatten(structure, range(len(leaves)))

    def select(self, outputs: PyTree) -> Computation:
        """Return the computation of a pytree of entries of `self.outputs`."""
        indices, structure = jax.tree.flatten(outputs)
        positions = {index: position for position, index in enumerate(sorted(set(indices)))}
        jaxpr, is_used = partial_eval.dce_jaxpr(
            partial_eval.convert_constvars_jaxpr(self._traced.jaxpr),
            [index in positions for index in range(len(self._traced.jaxpr.outvars))],
        )
        input_flags = iter(is_used)
        return Computation(
            jaxpr,
            [constant for constant in self._traced.consts if next(input_flags)],
            tuple(name for name in self._parameter_names if next(input_flags)),
            tuple(index for index, is_input_used in enumerate(input_flags) if is_input_used),
            lambda results: jax.tree.unflatten(structure, [results[positions[index]] for index in indices]),
        )

    def find_parents(self, outputs: Mapping[str, PyTree]) -> set[str]:
        """Return the parameters on which the entry of `outputs` for some other parameter depends."""
        parents: set[str] = set()
        # Any two indices differ in some bit, so 2 log2(n) selections cover every pair of n parameters.
        for bit, value in itertools.product(range((len(outputs) - 1).bit_length()), (0, 1)):
            children = {name for index, name in enumerate(outputs) if (index >> bit) & 1 == value}
            parents |= set(self.select([outputs[name] for name in children]).parameters) - children
        return parents


def make_test_params(
    supports: Mapping[str, Support], data: PyTree, frequency: Real = 1.0, scale: float = 1.0
) -> Params:
    """Return parameters inside their supports, with distinct unconstrained coordinates in (-scale, scale)."""
    params: dict[str, Array] = {}
    start = 1
    for name, support in supports.items():
        unconstrained = scale * jnp.sin(frequency * np.arange(start, start + support.size))
        params[name] = support.constrain(unconstrained, params, data)[0]
        start += support.size
    return params


def have_equal_values(first: ArrayLike, second: ArrayLike) -> bool:
    """Whether two arrays hold the same sequence of numbers, whatever their shapes and dtypes."""
    if not is_concrete(first, second) or np.size(first) != np.size(second):
        return first is second
    return np.allclose(np.ravel(first), np.ravel(second), rtol=1e-6, atol=0, equal_nan=True)


def _get_size(variable: _Atom) -> int:
    return variable.aval.size


def _list_values(array: ArrayLike) -> ValueSet:
    if not is_concrete(array) or not np.issubdtype(getattr(array, "dtype", float), np.number):
        return None
    values = np.unique(np.asarray(array, float))
    return frozenset(values.tolist()) if values.size <= _MAX_VALUE_COUNT else None


def _is_log_indicator(values: ValueSet) -> bool:
    return values is not None and all(value == 0 or value <= _MAX_EXCLUDED_LOG_DENSITY for value in values)


def _compute_union(sets: Sequence[ValueSet]) -> ValueSet:
    return None if None in sets else frozenset().union(*filter(None, sets))


def _propagate_values(jaxpr: Jaxpr, inputs: Sequence[ValueSet]) -> list[ValueSet]:
    """Abstract interpretation of `jaxpr` over finite sets of values."""
    value_sets = dict(zip(jaxpr.invars, inputs, strict=True))

    def get_values(variable: _Atom) -> ValueSet:
        if variable.aval.dtype == bool:
            return frozenset([0.0, 1.0])
        return _list_values(variable.val) if isinstance(variable, Literal) else value_sets.get(variable)

    for equation in jaxpr.eqns:
        outputs = _apply_equation(equation, [get_values(variable) for variable in equation.invars])
        value_sets.update(zip(equation.outvars, outputs, strict=False))
    return [get_values(variable) for variable in jaxpr.outvars]


def _apply_equation(equation: JaxprEqn, operands: list[ValueSet]) -> list[ValueSet]:
    name = equation.primitive.name
    if name in ("jit", "cond", "scan"):
        bodies = [
            _propagate_values(body, operands if name == "jit" else [None] * len(body.invars))
            for body in jaxprs_in_params(equation.params)
        ]
        return [_compute_union(alternatives) for alternatives in zip(*bodies, strict=True)]
    if name == "select_n":
        return [_compute_union(operands[1:])]
    if name in _REARRANGEMENTS or (name == "reduce_sum" and _is_log_indicator(operands[0])):
        return [_compute_union(operands)]
    if name in _ARITHMETIC and all(operands):
        combinations = itertools.product(*filter(None, operands))
        with np.errstate(all="ignore"):
            return [_list_values(np.array([_ARITHMETIC[name](*row) for row in combinations]))]
    return []
