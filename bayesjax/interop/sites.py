"""The rules for sites and factors that NumPyro and PyMC models share."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bayesjax.core.labeled_inputs import get_axis_labels, is_frame, read_column
from bayesjax.core.observations import Observations, summarize_observations
from bayesjax.core.structure import ModelStructure
from bayesjax.core.supports import Support
from bayesjax.interop.computations import Computation, have_equal_values
from bayesjax.numerics.types import NumericArray, PyTree


class SiteError(ValueError):
    """A site is invalid, whichever of the model's arrays are traced."""


class ObservedSite(NamedTuple):
    """The observations of one site.

    Attributes:
        values: The observed array.
        is_discrete: Whether each value has a probability mass, broadcast to `values`; None if unknown.
        mask: Which values are observed, broadcast to `values`.
    """

    values: NumericArray
    is_discrete: bool | NumericArray | None
    mask: bool | NumericArray = True


def check_broadcast(
    name: str, value_shape: tuple[int, ...], term_shape: tuple[int, ...], may_repeat: bool = True
) -> None:
    """Raise if the site `name` has more log density terms than values, unless one value `may_repeat`."""
    size = math.prod(value_shape)
    if size < math.prod(term_shape) and not (size == 1 and may_repeat):
        raise SiteError(
            f"the value of {name!r} has shape {value_shape}, which its distribution broadcasts to "
            f"{term_shape}, so each entry would count more than once. Give the value and the distribution's "
            "parameters the same shape, for example with ravel() on a column"
        )


def check_support(name: str, values: np.ndarray, is_invalid: np.ndarray, distribution: str) -> None:
    """Raise if `is_invalid` holds for any of the observed `values`, whose leading axes it indexes."""
    if is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist()
        raise SiteError(
            f"the observed site {name!r} has the value {values[*index]}{f' at index {index}' * bool(index)}, "
            f"which is outside the support of its {distribution} distribution "
            f"({is_invalid.sum()} of {is_invalid.size} values are)"
        )


def check_data_names(data: object, expected: Collection[str]) -> None:
    """Raise unless `data` is a dict with exactly the `expected` names."""
    if not isinstance(data, Mapping) or set(data) != set(expected):
        actual = sorted(data) if isinstance(data, Mapping) else type(data).__name__
        raise SiteError(
            f"data must be a dict with the names {sorted(expected)}, like model.data; got {actual}. To "
            "change a fixed value, convert the model again"
        )


def is_prior_factor(
    factor: Computation,
    data: PyTree,
    observed_arrays: Sequence[NumericArray],
    shapes: Mapping[str, tuple[int, ...]],
    flat_names: Collection[str],
) -> bool:
    """Whether a factor or potential belongs to the prior rather than the likelihood.

    It does if it reads no observations and either restricts the parameters (it is 0 or -inf) or gives a
    density to a parameter in `flat_names`.

    Args:
        factor: The computation of its log density.
        data: The model's data.
        observed_arrays: The arrays that the values of the observed sites are computed from.
        shapes: The shape of each parameter.
        flat_names: The parameters that have a flat prior and are not declared improper.
    """
    arrays = factor.get_arrays(data)
    if not factor.parameters or any(have_equal_values(a, b) for a in arrays for b in observed_arrays):
        return False
    sizes = {np.size(array) for array in arrays} - {1}
    if factor.is_indicator():
        # Without observed sites, any array but a bound for each entry of a parameter may hold observations.
        return bool(observed_arrays) or sizes <= {math.prod(shapes[name]) for name in factor.parameters}
    return bool(observed_arrays) and not sizes and not set(factor.parameters).isdisjoint(flat_names)


def declare_structure(supports: Mapping[str, Support], parent_names: Collection[str]) -> ModelStructure:
    """Return the structure of a model in which the priors of other parameters depend on `parent_names`.

    It is only a hint for detection: the likelihood may couple any coordinates, also across a plate.
    """
    is_parent = np.repeat([name in parent_names for name in supports], [s.size for s in supports.values()])
    return ModelStructure(candidate_hyperparameters=np.flatnonzero(is_parent) if is_parent.any() else None)


def summarize_sites(sites: Sequence[ObservedSite], inputs: Sequence[PyTree]) -> Observations | None:
    """Summarise the observed sites of a model whose arrays, series and frames are `inputs`."""
    if not sites:
        return None
    values, is_discrete = (np.concatenate(parts) for parts in zip(*map(_flatten_site, sites), strict=True))
    columns = [
        (read_column(column), get_axis_labels(item, 0))
        for item in inputs
        for column in ([item[name] for name in item.columns] if is_frame(item) else [item])
    ]
    columns = [(array, index) for array, index in columns if array.dtype.kind in "biuf"]
    # Other inputs identify the rows only if the model observes an input without reordering it.
    indices = [index for array, index in columns if have_equal_values(array, values)]
    return summarize_observations(
        values,
        None if any(site.is_discrete is None for site in sites) else is_discrete,
        covariates=[array for array, _ in columns] if indices else (),
        index=next((index for index in indices if index is not None), None),
    )


def _flatten_site(site: ObservedSite) -> tuple[np.ndarray, np.ndarray]:
    values, is_discrete, mask = np.broadcast_arrays(
        site.values, False if site.is_discrete is None else site.is_discrete, site.mask
    )
    # One-hot rows are the same observations as their class indices.
    is_binary_matrix = values.ndim == 2 and is_discrete.all() and mask.all() and np.isin(values, (0, 1)).all()
    if is_binary_matrix and values.shape[1] > 1 and (values.sum(1) == 1).all():
        return values.argmax(1), is_discrete[:, 0]
    return values[mask], is_discrete[mask]
