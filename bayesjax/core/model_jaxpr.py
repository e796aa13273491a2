"""A model's prior and likelihood as one jaxpr, with a name for each input."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from bayesjax.core.inputs import as_scalar
from bayesjax.core.model import Model, ModelSignature, Params, build_abstract_arguments
from bayesjax.numerics.types import NumericArray

_CONSTANT_NAME = "a constant"


class ModelJaxpr(NamedTuple):
    """``(leaves of params, leaves of model) -> (log prior, log likelihood)``."""

    jaxpr: Jaxpr
    constants: list[NumericArray]
    input_names: list[str]


@functools.lru_cache(maxsize=256)
def trace_model(signature: ModelSignature) -> ModelJaxpr:
    """Return the jaxpr of the models that have `signature`."""
    point, model = build_abstract_arguments(signature)
    params = {
        name: jax.ShapeDtypeStruct(support.shape, point.dtype) for name, support in model.params.items()
    }

    def compute_terms(params: Params, model: Model) -> tuple[Array, Array]:
        log_prior = as_scalar(model.log_prior(params, model.data), "log_prior")
        return log_prior, jnp.sum(model.log_likelihood(params, model.data))

    traced = jax.make_jaxpr(compute_terms)(params, model)
    param_names, data_names = (
        [prefix + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
        for prefix, tree in (("params", params), ("data", model.data))
    )
    names = param_names + [_CONSTANT_NAME] * (len(signature.leaf_types) - len(data_names)) + data_names
    return ModelJaxpr(traced.jaxpr, traced.consts, names)


def select_names(sources: frozenset[str], prefix: str) -> list[str]:
    """Return the input names among `sources` that belong to "params" or to "data"."""
    return sorted(name for name in sources if name.startswith(prefix))
