"""A model's prior as one compiled program for blocks of points, which NumPy code calls as a black box."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import Partial, PyTreeDef

from bayesjax.core.model import Model
from bayesjax.core.prior_extrapolation import evaluate_clipped_prior
from bayesjax.core.structure import ModelStructure
from bayesjax.numerics.chunking import chunk_size, footprint
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.jaxpr_digest import compute_array_digest

_MAX_BLOCK_SIZE = 256
_SUMS = frozenset({"add", "add_any", "reduce_sum", "dot_general"})
_LINEAR_OPERATIONS = _SUMS | {
    "abs", "broadcast_in_dim", "concatenate", "convert_element_type", "div", "max", "mul", "neg", "reshape",
    "select_n", "squeeze", "stack", "sub",
}  # fmt: skip


class _Dependence(NamedTuple):
    """The parameters that a variable depends on, and whether it is linear in exponentials of them."""

    sources: frozenset[Var] = frozenset()
    is_exponential: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class PriorProgram:
    """The prior of a model, with every array that it reads known.

    Attributes:
        model: The model without its likelihood, and with zeros for the arrays that the prior does not read.
        cost: The array elements that one evaluation processes.
        cache: Results by name, shared by all programs with the same functions and arrays.
    """

    model: Model
    cost: int
    cache: dict[str, object]

    @staticmethod
    def from_model(model: Model) -> PriorProgram | None:
        """Return the program in the current precision, or None if the prior reads a traced array."""
        leaves, tree = jax.tree.flatten(remove_likelihood(model))
        types = tuple(jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        signature = tree, types, jnp.result_type(float)
        is_used, cost = _analyze_inputs(*signature)
        if not is_concrete(list(itertools.compress(leaves, is_used))):
            return None
        arrays = [
            np.asarray(leaf, struct.dtype)
            if used
            else np.broadcast_to(np.zeros((), struct.dtype), struct.shape)
            for leaf, struct, used in zip(leaves, types, is_used, strict=True)
        ]
        digests = tuple(map(compute_array_digest, itertools.compress(arrays, is_used)))
        # A Python function may read a global that has changed since the last call.
        cache = {} if _calls_python(model) else _get_cache((signature, digests))
        return PriorProgram(jax.tree.unflatten(tree, arrays), cost, cache)

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log prior and its Jacobian term. The first is NaN where a point is not representable."""
        size = min(chunk_size(self.cost), _MAX_BLOCK_SIZE)
        results = []
        for start in range(0, len(points), size):
            block = points[start : start + size]
            if len(block) < size:
                block = np.concatenate([block, np.tile(block[-1], (size - len(block), 1))])
            results.append(_evaluate_block(self.model, block.astype(jnp.result_type(float), copy=False)))
        log_prior, log_jacobian = np.concatenate(results, 1)[:, : len(points)]
        return log_prior, log_jacobian


def remove_likelihood(model: Model) -> Model:
    """Return a copy of `model` whose likelihood is 1, without tracing or validating it again."""
    copy = jax.tree.map(lambda leaf: leaf, model)
    vars(copy).update(log_likelihood=Partial(_return_zero), sample_prior=None, structure=ModelStructure())
    return copy


def find_mixture_kinds(model: Model) -> set[str]:
    """Return "univariate" or "multivariate" for each log of a sum of exponentials in `log_prior`.

    A mixture may have a narrow component that no evaluation sees, so a mass below 1 proves little.
    """
    params = {
        name: jax.ShapeDtypeStruct(support.shape, jnp.result_type(float))
        for name, support in model.params.items()
    }
    jaxpr = jax.make_jaxpr(lambda values: model.log_prior(values, model.data))(params).jaxpr
    kinds: set[str] = set()
    _propagate_exponentials(jaxpr, [_Dependence(frozenset([variable])) for variable in jaxpr.invars], kinds)
    return kinds


def _propagate_exponentials(jaxpr: Jaxpr, inputs: list[_Dependence], kinds: set[str]) -> list[_Dependence]:
    """Return the dependence of each output, and add the mixtures in `jaxpr` to `kinds`."""
    states, constant = dict(zip(jaxpr.invars, inputs, strict=True)), _Dependence()

    def read_states(variables: Sequence[Var | Literal]) -> list[_Dependence]:
        return [constant if isinstance(x, Literal) else states.get(x, constant) for x in variables]

    for equation in jaxpr.eqns:
        operands, name = read_states(equation.invars), equation.primitive.name
        sources = frozenset(source for operand in operands for source in operand.sources)
        is_exponential = any(operand.is_exponential for operand in operands)
        stays_exponential = bool(sources) if name == "exp" else is_exponential and name in _LINEAR_OPERATIONS
        outputs = [_Dependence(sources, stays_exponential)] * len(equation.outvars)
        if name in ("log", "log1p") and is_exponential:
            size = equation.outvars[0].aval.size  # type: ignore[attr-defined]
            input_size = sum(source.aval.size for source in sources if source.aval.size >= size)  # type: ignore[attr-defined,misc]
            kinds.add("multivariate" if input_size > size else "univariate")
        for body in jaxprs_in_params(equation.params):
            is_aligned = len(body.invars) == len(operands) and len(body.outvars) == len(outputs)
            results = _propagate_exponentials(
                body, operands if is_aligned else [_Dependence(sources)] * len(body.invars), kinds
            )
            outputs = results if is_aligned else outputs
        states.update(zip(equation.outvars, outputs, strict=True))
    return read_states(jaxpr.outvars)


@functools.lru_cache(maxsize=64)
def _analyze_inputs(
    tree: PyTreeDef, types: tuple[jax.ShapeDtypeStruct, ...], dtype: np.dtype
) -> tuple[list[bool], int]:
    """Return which leaves of the model its prior reads, and the cost of one evaluation."""
    model = jax.tree.unflatten(tree, types)
    point = jax.ShapeDtypeStruct((model.dim,), dtype)

    def evaluate(point: Array, model: Model) -> Array:
        return evaluate_clipped_prior(model, point).log_prior

    _, is_used = dce_jaxpr(jax.make_jaxpr(evaluate)(point, model).jaxpr, [True])
    cost = model.cost if _calls_python(model) else max(footprint(evaluate, point, model), model.dim)
    return is_used[-len(types) :] if types else [], cost


@functools.lru_cache(maxsize=64)
def _get_cache(key: Hashable) -> dict[str, object]:
    return {}


def _calls_python(model: Model) -> bool:
    """Whether `model` is a host model, which reports the cost of its callbacks in place of its footprint."""
    return type(model).cost is not Model.cost


@quick_jit
def _evaluate_block(model: Model, points: Array | np.ndarray) -> Array:
    clipped = jax.vmap(evaluate_clipped_prior, (None, 0))(model, points)
    is_representable = jnp.all(clipped.point == points, 1)
    return jnp.stack([jnp.where(is_representable, clipped.log_prior, np.nan), clipped.log_jacobian])


def _return_zero(params: dict[str, Array], data: object) -> float:
    return 0.0
