"""PyTensor graphs as JAX and NumPy functions, without changing the process's settings."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.compile import SharedVariable, mode
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import graph_inputs, walk
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.xtensor.type import XTensorType, as_xtensor

from bayesjax.interop.sites import SiteError
from bayesjax.numerics.types import NumericArray

# This import sets JAX's precision to PyTensor's.
_precision = jax.enable_x64.get_global()
from pytensor.link.jax.dispatch import jax_funcify  # noqa: E402

jax.config.update("jax_enable_x64", _precision)

type Tensor = Any
"""A PyTensor variable, with or without dimension names. The two classes share no typed interface."""
type Values = dict[str, NumericArray]

_MAX_CACHED_SHAPES = 16


def strip_dims(variable: Tensor) -> Tensor:
    """Return `variable` without the dimension names that `pymc.dims` adds."""
    return variable.values if isinstance(variable.type, XTensorType) else variable


def copy_dims(like: Variable, tensor: Tensor) -> Tensor:
    """Return `tensor` with the dimension names of `like`, if it has any."""
    return as_xtensor(tensor, dims=like.type.dims) if isinstance(like.type, XTensorType) else tensor


def make_input(like: Variable, shape: Iterable[int | None], name: str) -> Tensor:
    """Return a variable of the dtype and dimension names of `like`, which `Graph` reads under `name`."""
    tensor = pt.TensorType(like.type.dtype, tuple(shape))()
    tensor.name = name  # `pt.tensor` would parse the name as a dtype.
    return copy_dims(like, tensor)


def list_inputs(outputs: Iterable[Variable]) -> list[Tensor]:
    """Return the variables from `make_input` that `outputs` depend on."""
    return [root for root in graph_inputs(outputs) if not isinstance(root, Constant | SharedVariable)]


def list_value_inputs(output: Variable) -> set[str]:
    """Return the names of the inputs whose values, not only shapes, `output` depends on."""

    def list_operands(variable: Tensor) -> list[Variable] | None:
        return (
            variable.owner.inputs
            if variable.owner and not isinstance(variable.owner.op, Shape | Shape_i)
            else None
        )

    roots = (variable for variable in walk([output], list_operands, bfs=False) if variable.owner is None)
    return {root.name for root in list_inputs(roots)}


def freeze_shared(outputs: list[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Apply `replacements`, and fix every other shared array at its current value."""
    constants = {
        root: copy_dims(root, pt.constant(root.get_value(), dtype=root.type.dtype))
        for root in graph_inputs(outputs)
        if isinstance(root, SharedVariable) and isinstance(root.type, pt.TensorType | XTensorType)
    }
    return clone_replace(outputs, constants | dict(replacements), rebuild_strict=False) if outputs else []


class Graph:
    """`outputs` as a function of a dict of arrays by input name."""

    def __init__(self, outputs: list[Tensor]) -> None:
        self.outputs = [strip_dims(output) for output in outputs]
        self.inputs = list_inputs(self.outputs)
        self._specialize = functools.lru_cache(_MAX_CACHED_SHAPES)(self._specialize)  # type: ignore[method-assign]
        self._translate = functools.lru_cache(_MAX_CACHED_SHAPES)(self._translate)  # type: ignore[method-assign]

    def __call__(self, values: Mapping[str, NumericArray]) -> list[jax.Array]:
        """Evaluate the outputs with JAX."""
        if not self.outputs:
            return []
        shapes = tuple(jnp.shape(values[root.name]) for root in self.inputs)
        with warnings.catch_warnings():
            # PyTensor names float64 in every cast, and a float32 trace must ignore it.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            function = self._translate(shapes, jnp.result_type(float))
            return list(function(*(jnp.asarray(values[root.name], root.dtype) for root in self.inputs)))

    def evaluate(self, values: Mapping[str, NumericArray]) -> list[np.ndarray]:
        """Evaluate the outputs with NumPy, which compiles nothing."""
        return self._numpy_function(*(np.asarray(values[root.name], root.dtype) for root in self.inputs))

    def __reduce__(self) -> tuple[object, ...]:
        return Graph, (self.outputs,)

    @functools.cached_property
    def _numpy_function(self) -> Callable[..., list[np.ndarray]]:
        return pytensor.function(self.inputs, self.outputs, mode="FAST_COMPILE", on_unused_input="ignore")

    def _specialize(self, shapes: tuple[tuple[int, ...], ...]) -> FunctionGraph:
        """Rewrite the graph for inputs of these shapes, which JAX needs as constants."""
        inputs = {
            root: make_input(root, shape, root.name) for root, shape in zip(self.inputs, shapes, strict=True)
        }
        for root, shape in zip(self.inputs, shapes, strict=True):
            if not root.type.is_super(inputs[root].type):
                raise SiteError(
                    f"{root.name!r} has shape {shape}, but the PyMC model needs {root.type.shape}"
                )
        outputs = clone_replace(self.outputs, inputs, rebuild_strict=False)
        graph = FunctionGraph(
            [*inputs.values(), *(root for root in graph_inputs(outputs) if isinstance(root, SharedVariable))],
            outputs,
            clone=True,
        )
        in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
        mode.JAX.including("local_remove_all_assert").optimizer.rewrite(graph)
        for index in reversed(range(len(inputs), len(graph.inputs))):
            if graph.clients[graph.inputs[index]]:
                raise SiteError(
                    "the PyMC model's density is random, as with pm.Minibatch; the evidence needs all rows"
                )
            graph.remove_input(index)
        return graph

    def _translate(
        self, shapes: tuple[tuple[int, ...], ...], precision: np.dtype
    ) -> Callable[..., list[jax.Array]]:
        with jax.core.eval_context():
            return jax_funcify(self._specialize(shapes))
