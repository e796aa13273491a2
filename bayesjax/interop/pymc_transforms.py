"""PyMC's transforms as supports, and the prior mass that each one keeps."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
from jax import Array
from jax.tree_util import Partial
from pymc.distributions import transforms
from pymc.distributions.continuous import CircularContinuous, PositiveContinuous, UnitContinuous
from pymc.distributions.distribution import support_point
from pymc.distributions.multivariate import SimplexContinuous

from bayesjax.core.model import Params
from bayesjax.core.supports import Support, interval, real
from bayesjax.interop.computations import make_test_params
from bayesjax.interop.order_probability import compute_log_order_probability
from bayesjax.interop.pymc_terms import Terms, get_op
from bayesjax.interop.pytensor_graphs import Graph, Tensor, Values, list_value_inputs, make_input, strip_dims
from bayesjax.numerics.pytree import frozen, static

type Transform = Any
"""A transform of `pymc` or `pymc.dims`, or None for the identity."""

_UNCONSTRAINED = "__unconstrained__"
_DRAW_COUNT = 2000
_TEST_POINT_COUNT = 4
_DEFAULT_TRANSFORMS = {
    "log": PositiveContinuous,
    "logodds": UnitContinuous,
    "circular": CircularContinuous,
    "simplex": SimplexContinuous,
    "zerosum": pm.ZeroSumNormal,
}
_DEFAULT_INTERVAL_MODULES = ("pymc.distributions.continuous", "pymc.distributions.truncated")


def build_support(terms: Terms, rv: Tensor, transform: Transform) -> Support:
    """Return the range of `transform` as the support of `rv`."""
    shape, free_shape = terms.shapes[rv.name], terms.unconstrained_shapes[rv.name]
    if transform is None:
        return real(*shape)
    if transform.name == "circular":
        # This transform is periodic, and would count the circle repeatedly.
        return interval(-np.pi, np.pi, *shape)
    unconstrained, inputs = make_input(rv, free_shape, _UNCONSTRAINED), rv.owner.inputs
    outputs = (
        transform.backward(unconstrained, *inputs),
        transform.log_jac_det(unconstrained, *inputs),
        transform.forward(terms.values[rv], *inputs),
    )
    graphs = (terms.build_graph([output]) for output in outputs)
    return Support(shape, free_shape, depends=Partial(_Bijections(rv.name, *graphs)))


def split_ordered(transform: Transform) -> tuple[Transform, transforms.Ordered | None]:
    """Return the transform that precedes a final `Ordered`, and that `Ordered`; either may be None."""
    *preceding, last = getattr(transform, "transform_list", [transform])
    if not isinstance(last, transforms.Ordered) or len(preceding) > 1:
        return transform, None
    return (preceding[0] if preceding else None), last


def covers_support(rv: Tensor, transform: Transform) -> bool:
    """Whether the range of `transform` is known to be the whole support of `rv`."""
    op = get_op(rv)
    if transform is None:
        return not isinstance(op, SimplexContinuous | pm.ZeroSumNormal | CircularContinuous)
    if transform.name == "interval":
        return getattr(getattr(transform, "args_fn", None), "__module__", None) in _DEFAULT_INTERVAL_MODULES
    return "cholesky" in transform.name or isinstance(op, _DEFAULT_TRANSFORMS.get(transform.name, ()))


def draw_unconstrained(rv: Tensor, transform: Transform, draw_count: int = _DRAW_COUNT) -> np.ndarray | None:
    """Return prior draws of `rv` mapped by `transform`, NaN outside its range; None without a sampler."""
    variable = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
    try:
        with np.errstate(all="ignore"):
            return pm.draw(strip_dims(variable), draw_count, random_seed=0, mode="FAST_COMPILE")
    except NotImplementedError, ValueError:
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class OrderedPrior:
    """The prior of a variable in the coordinates that an `Ordered` transform sorts.

    Attributes:
        support: The map from those coordinates to the variable.
        term: The variable's elementwise log density.
        centers: A typical value of the variable, if its entries are independent given the data.
    """

    name: str
    support: Support
    term: Graph
    centers: Graph | None
    is_ascending: bool

    def compute_log_mass(self, data: Values) -> Array:
        """Return the log prior probability of the order, for independent entries."""
        assert self.centers is not None
        step = 1 if self.is_ascending else -1
        bijection = self.support.depends({}, data) if self.support.depends else None

        def compute_log_densities(unconstrained: Array) -> Array:
            unconstrained = unconstrained[..., ::step]
            value = bijection(unconstrained) if bijection else unconstrained
            log_jacobian = bijection.log_abs_det_jacobian(unconstrained, value) if bijection else 0
            return (self.term(data | {self.name: value})[0] + log_jacobian)[..., ::step]

        centers = jnp.broadcast_to(self.centers(data)[0], self.support.shape).astype(float)
        centers = bijection.inv(centers) if bijection else centers
        return compute_log_order_probability(compute_log_densities, centers[..., ::step])

    def is_exchangeable(self, supports: dict[str, Support], data: Values, points: np.ndarray) -> bool:
        """Whether permuting the last axis of `points` keeps their density, also with other `data`."""
        size = points.shape[-1]
        # A cycle and a transposition generate all permutations.
        transposition = [1 % size, 0, *range(2, size)][:size]
        permuted_points = np.stack([points, np.roll(points, 1, -1), points[..., transposition]])
        inputs = {root.name for root in self.term.inputs}
        perturbed = {
            name: _perturb_array(np.asarray(array)) for name, array in data.items() if name in inputs
        }

        def compute_log_density(unconstrained: Array, data: Values) -> Array:
            params = make_test_params(supports, data)
            value, log_jacobian = self.support.constrain(unconstrained, params, data)
            return self.term(data | params | {self.name: value})[0].sum() + log_jacobian

        evaluate = jax.jit(jax.vmap(jax.vmap(compute_log_density, (0, None)), (0, None)))
        tables = (
            np.asarray(evaluate(permuted_points, values))
            for values in (data, data | perturbed)[: 1 + bool(perturbed)]
        )
        return all(
            np.isfinite(table).any() and np.allclose(table, table[0], 1e-10, 1e-10) for table in tables
        )


def _perturb_array(array: np.ndarray) -> np.ndarray:
    """Return `array` with a different increment added to each entry."""
    increments = np.arange(1, array.size + 1).reshape(array.shape)
    is_float = array.dtype.kind == "f"
    return array + (0.01 * (1 + abs(array)) * increments / array.size if is_float else increments)


def find_ordered_mass(terms: Terms, rv: Tensor, supports: dict[str, Support]) -> float | OrderedPrior | None:
    """Return the log prior mass that an `Ordered` transform keeps.

    The result is an `OrderedPrior` if the mass depends on the data, and None if it is unknown.
    """
    base, ordered = split_ordered(terms.model.rvs_to_transforms[rv])
    assert ordered is not None
    draws = draw_unconstrained(rv, base, _DRAW_COUNT if ordered.positive else _TEST_POINT_COUNT)
    if draws is None or (ordered.positive and (draws < 0).any()):
        return None
    term, support = terms.build_graph([terms.log_densities[rv]]), build_support(terms, rv, base)
    inputs = list_value_inputs(term.outputs[0]) - {rv.name}
    is_independent = (
        get_op(rv).ndim_supp == 0 and not inputs & terms.shapes.keys() and support.shape == support.free_shape
    )
    centers = terms.build_graph([support_point(rv)]) if is_independent else None
    prior = OrderedPrior(rv.name, support, term, centers, ordered.ascending)
    if prior.is_exchangeable(supports, terms.data, draws[:_TEST_POINT_COUNT]):
        return -math.lgamma(draws.shape[-1] + 1) * math.prod(draws.shape[1:-1])
    if not is_independent or np.isnan(log_mass := jax.jit(prior.compute_log_mass)(terms.data)):
        return None
    return prior if inputs else float(log_mass)


@dataclasses.dataclass(frozen=True)
class _Bijections:
    """A variable's transform. Given the preceding parameters and the data, it acts as a NumPyro bijection."""

    name: str
    backward: Graph
    log_jacobian: Graph
    forward: Graph

    def __call__(self, preceding_params: Params, data: Values) -> _Bijection:
        return _Bijection(self, data | preceding_params)


@frozen
class _Bijection:
    """A pytree, so that `Model` can trace `_Bijections` and reuse compiled code for new data."""

    graphs: _Bijections = static()
    inputs: Values

    def __call__(self, unconstrained: Array) -> Array:
        return self.graphs.backward(self.inputs | {_UNCONSTRAINED: unconstrained})[0]

    def log_abs_det_jacobian(self, unconstrained: Array, value: Array) -> Array:
        return self.graphs.log_jacobian(self.inputs | {_UNCONSTRAINED: unconstrained})[0]

    def inv(self, value: Array) -> Array:
        return self.graphs.forward(self.inputs | {self.graphs.name: value})[0]
