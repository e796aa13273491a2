"""A user's function, traced when it is given, so that later changes to what it reads do not alter it.

JAX identifies a function by its address, and so reuses compiled code after a global, an attribute or a
closure variable has changed. A `Snapshot` is identified by its jaxpr and constants as well.
"""

import functools
import itertools
import re
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.tree_util import Partial, PyTreeDef

from bayesjax.numerics import jaxpr_digest
from bayesjax.numerics.control import is_concrete, is_tracing
from bayesjax.numerics.precision import full_precision
from bayesjax.numerics.types import PyTree

# Larger arrays are shared with the caller, since a copy would double the memory in use.
MAX_COPIED_BYTES = 2**26
_LIBRARY_MODULE = re.compile(r"(bayesjax(?!\.__main__)|jax|numpyro|builtins|collections)\b")
_LIBRARY_FILE = re.compile(r"[/\\](jax|numpyro|pytensor)[/\\]")

_trace_context = jax.make_user_context()
_trace_indices = itertools.count()
_traced_bodies: weakref.WeakSet[Jaxpr] = weakref.WeakSet()
_snapshots: weakref.WeakValueDictionary[Hashable, Snapshot] = weakref.WeakValueDictionary()


class Signature(NamedTuple):
    """The types of a call's arguments, and the precision that it is traced in."""

    tree: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    float64: bool

    @staticmethod
    def from_arguments(arguments: PyTree) -> Signature:
        """Return the signature of a pytree of arrays, or of their shapes, in the current precision."""
        leaves, tree = jax.tree.flatten(arguments)
        array_types = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves)
        canonical = jax.dtypes.canonicalize_dtype
        structs = (jax.ShapeDtypeStruct(x.shape, canonical(x.dtype, True)) for x in array_types)
        return Signature(tree, tuple(structs), jnp.result_type(float) == np.float64)


class Trace:
    """A function's jaxpr for one signature, with the values of the constants that it read."""

    def __init__(self, function: Callable[..., PyTree], signature: Signature) -> None:
        traced, outputs = _make_current_jaxpr(function, signature)
        self.signature, self.jaxpr = signature, traced.jaxpr
        self.output_tree: PyTreeDef = jax.tree.structure(outputs)
        self.constants = [_uncommit(_copy_if_small(constant)) for constant in traced.consts]
        self.has_tracers = not is_concrete(self.constants)
        self.structure = jaxpr_digest.describe_structure(self.jaxpr)
        self.values = [*self.constants, *(literal.val for literal in jaxpr_digest.list_literals(self.jaxpr))]
        self.value_digests = tuple(
            jaxpr_digest.compute_array_digest(value) if is_concrete(value) else "tracer"
            for value in self.values
        )
        self.digest = jaxpr_digest.compute_digest([self.structure.digest, *self.value_digests])

    @property
    def structure_key(self) -> Hashable:
        """Equal for two traces that differ only in `values`."""
        return self.structure, self.signature, self.output_tree

    def __call__(self, *arguments: PyTree) -> PyTree:
        outputs = jax.core.eval_jaxpr(self.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return self.output_tree.unflatten(outputs)


class Replay:
    """A callable that evaluates a stored jaxpr."""


class Snapshot(Replay):
    """A function with its traces, which it replays for arguments of the same types."""

    def __init__(self, function: Callable[..., PyTree], traces: tuple[Trace, ...] = ()) -> None:
        self.function, self.traces = function, traces

    def find_trace(self, arguments: tuple[PyTree, ...]) -> Trace | None:
        """Return the trace for these arguments in the current precision, if there is one."""
        try:
            signature = Signature.from_arguments(arguments)
        except TypeError:
            return None
        return next((trace for trace in self.traces if trace.signature == signature), None)

    def __call__(self, *arguments: PyTree) -> PyTree:
        if trace := self.find_trace(arguments):
            return trace(*arguments)
        if self.traces and not self.traces[0].has_tracers:
            current = Trace(self.function, self.traces[0].signature)
            if not current.has_tracers and current.digest != self.traces[0].digest:
                raise ValueError(
                    f"{getattr(self.function, '__name__', 'a function of the model')} must be traced for "
                    "arguments of other shapes, but a global, attribute or closure variable that it reads "
                    "has changed since the model was built. Build the model again, or pass it as data"
                )
        return self.function(*arguments)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Snapshot, (self.function,)


def capture(function: PyTree, *examples: PyTree, current_precision_only: bool = False) -> Partial:
    """Return `function` with a snapshot for arguments like `examples`. An existing snapshot is kept.

    Outside a trace it is traced in float64, for plain calls, and in the caller's precision, for jit.
    """
    if isinstance(function.func, Replay) or _is_library_code(function):
        return function
    if function.keywords:
        function = Partial(_call_partial, function)
    precisions = [jnp.result_type(float) == np.float64]
    if not (current_precision_only or is_tracing() or jax.default_backend() == "tpu"):
        # The adapters build their models in a float64 scope, so the caller's precision is the global one.
        precisions = [True] if precisions[0] and jax.enable_x64.get_global() else [True, False]

    def generate_traces() -> Iterator[Trace]:
        for float64 in precisions:
            # The call that needs this trace repeats any error or warning. Data may still be a placeholder.
            try:
                with warnings.catch_warnings(action="ignore"), jax.enable_x64(float64):
                    trace = Trace(function.func, Signature.from_arguments((*function.args, *examples)))
            except Exception:
                continue
            yield trace

    traces = generate_traces()
    if (first := next(traces, None)) is None:
        return Partial(Snapshot(function.func), *function.args)
    key = (_make_function_key(function.func), first.structure_key, first.digest, len(precisions))
    if first.has_tracers or (snapshot := _snapshots.get(key)) is None:
        snapshot = _snapshots[key] = Snapshot(function.func, (first, *traces))
    return Partial(snapshot, *function.args)


def remove_snapshots(tree: PyTree) -> PyTree:
    """Return `tree` with the Python function in place of each snapshot."""

    def restore_function(node: PyTree) -> PyTree:
        if not isinstance(node, Partial):
            return node
        function = node.func.function if isinstance(node.func, Snapshot) else node.func
        return Partial(function, *remove_snapshots(node.args), **remove_snapshots(node.keywords))

    return jax.tree.map(restore_function, tree, is_leaf=lambda node: isinstance(node, Partial))


def _make_function_key(function: Callable[..., PyTree]) -> Hashable:
    try:
        hash(function)
    except TypeError:
        return id(function)
    return function


def _make_current_jaxpr(function: Callable[..., PyTree], signature: Signature) -> tuple[ClosedJaxpr, PyTree]:
    def make_jaxpr() -> tuple[ClosedJaxpr, PyTree]:
        # A new lambda each time, because JAX caches traces by function.
        traceable = jax.make_jaxpr(lambda x: function(*signature.tree.unflatten(x)), return_shape=True)
        with jax.enable_x64(signature.float64), full_precision(float64=False):
            return traceable(signature.leaves)

    traced, outputs = make_jaxpr()
    bodies = [
        body
        for body in jaxpr_digest.iterate_nested_jaxprs(traced.jaxpr)
        if not _LIBRARY_FILE.search(body.debug_info.func_src_info)
    ]
    if _traced_bodies.isdisjoint(bodies):
        _traced_bodies.update(bodies)
        return traced, outputs
    # A user's jitted function or loop body came from JAX's cache, and may hold old values.
    with _trace_context(next(_trace_indices)):
        return make_jaxpr()


def _is_library_code(tree: PyTree) -> bool:
    """Whether every function and class in a pytree is a library's, and so reads no user variable."""
    pending: list[PyTree] = [jax.tree.structure(tree)]
    while pending:
        node = pending.pop()
        pending += node.children()
        owner, node_data = node.node_data() or (type(None), None)
        if owner is Partial:
            if not isinstance(node_data, types.FunctionType) or node_data.__closure__:
                return False
            owner = node_data
        if not _LIBRARY_MODULE.match(owner.__module__ or ""):
            return False
    return True


def _call_partial(function: functools.partial[PyTree], *arguments: PyTree) -> PyTree:
    return function(*arguments)


def _copy_if_small(constant: PyTree) -> PyTree:
    is_small_buffer = isinstance(constant, np.ndarray) and constant.nbytes <= MAX_COPIED_BYTES
    return np.array(constant) if is_small_buffer else constant


def _uncommit(constant: PyTree) -> PyTree:
    """Let a small constant follow the program to any device; a committed one would select the device."""
    if not (isinstance(constant, jax.Array) and is_concrete(constant) and constant.committed):
        return constant
    is_numeric = not jax.dtypes.issubdtype(constant.dtype, jax.dtypes.extended)
    is_small = is_numeric and constant.is_fully_addressable and constant.nbytes <= MAX_COPIED_BYTES
    return np.asarray(constant) if is_small else constant
