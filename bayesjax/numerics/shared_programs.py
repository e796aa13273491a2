"""One compiled program for functions that differ only in their constants, and a bound on compiled code."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Literal, Var
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bayesjax.numerics.control import is_concrete, is_tracing
from bayesjax.numerics.dataflow import Atom
from bayesjax.numerics.snapshots import Replay, Signature, Snapshot, Trace, capture
from bayesjax.numerics.types import NumericArray, PyTree

_MAX_TEMPLATES = 256
# An executable holds about 2 MB and 30 memory maps, and Linux allows a process 65,530 maps.
MAX_EXECUTABLES = 512


class _Template:
    """The first function seen with a structure, and the indices of the constants that have varied since."""

    def __init__(self, trace: Trace, snapshot: Snapshot | None) -> None:
        self.snapshot, self.signature, self.output_tree = snapshot, trace.signature, trace.output_tree
        self.values = [value if is_concrete(value) else None for value in trace.values]
        self.value_digests, self.varying_indices = trace.value_digests, set[int]()
        self.jaxpr = _convert_literals_to_inputs(trace.jaxpr)


@dataclasses.dataclass(frozen=True)
class _Program(Replay):
    """A template whose constants at `indices` are its first argument. The others are compiled in."""

    template: _Template
    indices: tuple[int, ...]

    def __call__(self, varying_values: list[NumericArray], *arguments: PyTree) -> PyTree:
        template = self.template
        if Signature.from_arguments(arguments) != template.signature:
            raise ValueError(
                "a function that closes over traced values takes only data of the model's shapes"
            )
        values_by_index = dict(zip(self.indices, varying_values, strict=True))
        values = [values_by_index.get(index, value) for index, value in enumerate(template.values)]
        outputs = jax.core.eval_jaxpr(template.jaxpr, [], *values, *jax.tree.leaves(arguments))
        return template.output_tree.unflatten(outputs)


_templates: collections.OrderedDict[Hashable, _Template] = collections.OrderedDict()
_model_signatures: set[Hashable] = set()
_retained_executable_count = 0


def share_program(function: Partial, *examples: PyTree, only_tracers: bool = False) -> Partial:
    """Return an equivalent function for `examples`, which reuses compiled code and closes over no tracer.

    The result may take no other shapes or precision. With `only_tracers`, a function without them is kept.
    """
    snapshot, arguments = function.func, (*function.args, *examples)
    if not isinstance(snapshot, Snapshot):
        return function
    trace = snapshot.find_trace(arguments)
    if is_tracing() and not (trace and trace.has_tracers):
        # The function may read a variable that was assigned a tracer after the snapshot.
        current = Trace(snapshot.function, Signature.from_arguments(arguments))
        trace = current if current.has_tracers else trace
    if trace is None or (only_tracers and not trace.has_tracers):
        return function

    template = _templates.pop(trace.structure_key, None)
    template = template or _Template(trace, None if trace.has_tracers else snapshot)
    _templates[trace.structure_key] = template
    if len(_templates) > _MAX_TEMPLATES:
        _templates.popitem(last=False)

    pairs = enumerate(zip(trace.value_digests, template.value_digests, strict=True))
    changed_indices = {index for index, (new, old) in pairs if new != old or new == "tracer"}
    if template.snapshot and not changed_indices:
        return Partial(template.snapshot, *function.args)
    template.varying_indices |= changed_indices
    indices = tuple(sorted(template.varying_indices))
    inputs = template.jaxpr.invars
    varying_values = [_convert_to_array(trace.values[index], inputs[index]) for index in indices]
    return Partial(_Program(template, indices), varying_values, *function.args)


def trace_function(function: Partial, *examples: PyTree) -> Partial:
    """Trace `function` now, for immediate use on arguments like `examples` in the current precision."""
    return share_program(capture(function, *examples, current_precision_only=True), *examples)


def limit_compiled_code(model_signatures: set[Hashable]) -> None:
    """Clear JAX's caches if they hold too many executables. JAX's own bound exceeds what a process may map.

    A call on known models compiles nothing, so it tolerates three times as many.
    """
    global _retained_executable_count
    client = jax.local_devices()[0].client
    limit = MAX_EXECUTABLES * (3 if model_signatures <= _model_signatures else 1)
    if len(client.live_executables()) > _retained_executable_count + limit:
        _templates.clear()
        _model_signatures.clear()
        jax.clear_caches()
        _retained_executable_count = len(client.live_executables())
    _model_signatures.update(model_signatures)


def _convert_to_array(value: ArrayLike, variable: Var) -> NumericArray:
    return (
        value if isinstance(value, jax.Array) else np.asarray(value, cast(ShapedArray, variable.aval).dtype)
    )


def _convert_literals_to_inputs(jaxpr: Jaxpr) -> Jaxpr:
    """Return a jaxpr whose inputs are the constants, the top-level literals and the arguments of `jaxpr`."""
    literal_inputs: list[Var] = []

    def convert_operand(operand: Atom) -> Atom:
        if not isinstance(operand, Literal):
            return operand
        literal_inputs.append(Var(operand.aval))
        return literal_inputs[-1]

    equations = [
        equation.replace(invars=list(map(convert_operand, equation.invars))) for equation in jaxpr.eqns
    ]
    outputs = list(map(convert_operand, jaxpr.outvars))
    inputs = [*jaxpr.constvars, *literal_inputs, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations)
