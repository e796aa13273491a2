"""A blackjax-style density, split into the prior and the likelihood that a model needs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bayesjax.core.inputs import as_data, as_scalar
from bayesjax.core.supports import Support, real
from bayesjax.numerics.types import PyTree


def split_log_density(
    log_density: Callable[[PyTree], ArrayLike], position: PyTree
) -> tuple[dict[str, Support], Partial, Partial]:
    """Return the supports, a log prior centred on `position`, and `log_density` minus that log prior."""
    if not callable(log_density):
        raise ValueError(f"log_density must be a function; got {log_density!r}")
    position = jax.tree.map(lambda leaf: leaf * 1.0, as_data(position, "position"))
    has_names = isinstance(position, dict) and all(hasattr(leaf, "shape") for leaf in position.values())
    if has_names or hasattr(position, "shape"):
        centre = position if has_names else {"position": position}
    else:
        centre = {"position": np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(position)])}
    params = {name: real(*np.shape(value)) for name, value in centre.items()}
    likelihood = Partial(
        _compute_log_likelihood, Partial(log_density), None if has_names else position, centre
    )
    return params, Partial(_compute_log_prior, centre), likelihood


def _compute_log_prior(centre: dict[str, Array], params: dict[str, Array], data: None) -> Array:
    """Return a wide Cauchy log density, which sets the region of the mode search and cancels in the sum."""
    terms = (jax.scipy.stats.cauchy.logpdf(params[name], centre[name], 5.0) for name in centre)
    return sum((jnp.sum(term) for term in terms), jnp.zeros(()))


def _compute_log_likelihood(
    log_density: Partial, template: PyTree, centre: dict[str, Array], params: dict[str, Array], data: None
) -> Array:
    position = params if template is None else ravel_pytree(template)[1](params["position"].ravel())
    return as_scalar(log_density(position), "log_density") - _compute_log_prior(centre, params, data)
