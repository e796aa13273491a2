"""The log density terms of a PyMC model, with the constants that PyMC omits."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.multivariate import SimplexContinuous
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import CheckParameterValue, replace_rvs_by_values
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.sparse import SparseTensorType
from pytensor.tensor.basic import Alloc, get_underlying_scalar_constant_value
from pytensor.tensor.random.op import RandomVariable
from scipy.sparse.csgraph import connected_components

from bayesjax.interop.pytensor_graphs import (
    Graph,
    Tensor,
    Values,
    copy_dims,
    freeze_shared,
    list_value_inputs,
    make_input,
    strip_dims,
)
from bayesjax.interop.sites import SiteError, check_broadcast, check_support

type PyMCModel = Any
type Op = Any

_TRANSPARENT_OPS = ("Alloc", "CheckParameterValue", "TensorFromXTensor", "XTensorFromTensor")


def get_op(rv: Tensor) -> Op:
    """Return the operation that defines a random variable's distribution, also for `pymc.dims`."""
    return getattr(rv.owner.op, "core_op", rv.owner.op)


def is_joint_imputation(rv: Tensor) -> bool:
    """Whether `rv` is one part of a partly observed multivariate variable, whose parts share one density."""
    return isinstance(rv.owner.op, PartialObservedRV) and rv.owner.op.ndim_supp > 0


def evaluate_shapes(graph: Graph, data: Values) -> list[tuple[int, ...]]:
    """Evaluate a graph whose outputs are shapes."""
    return [tuple(shape.tolist()) for shape in graph.evaluate(data)]


def check_observed_shapes(model: PyMCModel) -> None:
    """Raise for an observed value that the arguments of its distribution broadcast to a larger shape."""
    for rv in model.observed_RVs:
        if isinstance(op := rv.owner.op, RandomVariable):
            arrays: list[Tensor] = [model.rvs_to_values[rv], *op.dist_params(rv.owner)]
            shapes = evaluate_shapes(Graph([pt.as_tensor(array.shape) for array in arrays]), {})
            value_shape, *argument_shapes = (
                shape[: len(shape) - rank]
                for shape, rank in zip(shapes, [op.ndim_supp, *op.ndims_params], strict=True)
            )
            check_broadcast(rv.name, value_shape, np.broadcast_shapes(value_shape, *argument_shapes))


class Terms:
    """A PyMC model's graphs in terms of named inputs: the constrained parameters and the data.

    Attributes:
        free_rvs: The free variables that are parameters.
        data: The arrays that are inputs, by name.
        shapes: The shape of each parameter.
        unconstrained_shapes: The shape of its unconstrained form.
        shape_graph: The shapes of the parameters as a function of the data.
        values: For each random variable, the graph of its value.
        log_densities: For each parameter and observed variable, the graph of its elementwise log density.
    """

    def __init__(self, model: PyMCModel, improper: Collection[str], fixed_names: Collection[str]) -> None:
        self.model = model
        omitted = [rv for rv in model.free_RVs if self._is_unused_discrete_imputation(rv)]
        self.free_rvs = [rv for rv in model.free_RVs if rv not in omitted]
        if discrete_names := [rv.name for rv in self.free_rvs if not rv.dtype.startswith("float")]:
            raise SiteError(
                f"the PyMC model has the discrete latent variables {discrete_names}; marginalise them, as "
                "pm.Mixture does, or observe them"
            )
        if not self.free_rvs:
            raise SiteError("the PyMC model has no free variables")
        self.data: Values = {}
        self.values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self._replacements: dict[Tensor, Tensor] = {}
        for variable in model.data_vars:
            if variable.name not in fixed_names and not isinstance(variable, Constant):
                self._replacements[variable] = self._add_data(variable.name, variable, variable.get_value())
        for rv, value in self.values.items():
            if isinstance(value, Constant) and rv.name not in fixed_names:
                self.values[rv] = self._add_data(rv.name, value, value.data)

        transforms = model.rvs_to_transforms
        unconstrained = [
            rv if transforms[rv] is None else transforms[rv].forward(rv, *rv.owner.inputs)
            for rv in self.free_rvs
        ]
        sizes = [pt.as_tensor(strip_dims(variable).shape) for variable in [*model.free_RVs, *unconstrained]]
        self.shape_graph = Graph(freeze_shared(sizes, self._replacements))
        shapes = iter(evaluate_shapes(self.shape_graph, self.data))
        all_shapes = {rv: next(shapes) for rv in model.free_RVs}
        self.shapes = {rv.name: all_shapes[rv] for rv in self.free_rvs}
        self.unconstrained_shapes = {rv.name: next(shapes) for rv in self.free_rvs}
        self.values |= {rv: make_input(rv, self.shapes[rv.name], rv.name) for rv in self.free_rvs}
        self.values |= {rv: pt.zeros(all_shapes[rv], rv.dtype) for rv in omitted}

        rvs = [*self.free_rvs, *model.observed_RVs]
        terms = transformed_conditional_logp(rvs, rvs_to_values=self.values, rvs_to_transforms={})
        self.log_densities = {
            rv: self._correct_term(rv, strip_dims(term), rv.name in improper)
            for rv, term in zip(rvs, terms, strict=True)
        }

    def build_graph(self, outputs: list[Tensor]) -> Graph:
        """Return the function of the parameters and data that computes `outputs`."""
        return Graph(freeze_shared(self.substitute_values(outputs), self._replacements))

    def substitute_values(self, outputs: list[Tensor]) -> list[Tensor]:
        """Return `outputs` with each random variable of the model replaced by its value."""
        return list(replace_rvs_by_values(outputs, rvs_to_values=self.values)) if outputs else []

    def find_size_data(self) -> list[str]:
        """Return the names of the integer scalars in `data` whose value sets the shape of a parameter."""
        shapes = evaluate_shapes(self.shape_graph, self.data)
        return [
            root.name
            for root in self.shape_graph.inputs
            if root.dtype.startswith("int")
            and not root.ndim
            and evaluate_shapes(self.shape_graph, self.data | {root.name: self.data[root.name] + 1}) != shapes
        ]

    def check_observed_values(self) -> None:
        """Raise for an observed value that has zero density whatever the parameters."""
        checks = []
        for rv in self.model.observed_RVs:
            conditions = self.build_graph(list(_find_zero_density_conditions(self.log_densities[rv]))).outputs
            checks += [(rv, c) for c in conditions if not list_value_inputs(c) & self.shapes.keys()]
        values = self.build_graph([self.values[rv] for rv, _ in checks]).outputs
        inputs = self.data | {name: np.ones(shape) for name, shape in self.shapes.items()}
        results = Graph([*values, *(condition for _, condition in checks)]).evaluate(inputs) if checks else []
        for (rv, _), value, is_invalid in zip(checks, results, results[len(checks) :], strict=False):
            if is_invalid.shape == value.shape[: is_invalid.ndim]:
                name = getattr(get_op(rv), "name", None) or type(get_op(rv)).__name__.removesuffix("RV")
                check_support(rv.name, value, is_invalid != 0, name)

    def _add_data(self, name: str, variable: Tensor, array: np.ndarray) -> Tensor:
        self.data[name] = np.array(array)
        is_constant = isinstance(variable, Constant)
        shape = [1 if size == 1 else None for size in array.shape] if is_constant else variable.type.shape
        placeholder = make_input(variable, shape, name)
        # As in pm.set_data, a dimension has the length of the data along it.
        for axis, dim in enumerate(self.model.named_vars_to_dims.get(name, ())):
            length = self.model.dim_lengths.get(dim)
            if length is not None and length.owner is None and not isinstance(length, Constant):
                tensor_length = strip_dims(placeholder).shape[axis].astype(length.dtype)
                self._replacements.setdefault(length, copy_dims(length, tensor_length))
        return placeholder

    def _is_unused_discrete_imputation(self, rv: Tensor) -> bool:
        """Whether `rv` represents missing counts or classes on which nothing depends, so it sums to 1."""
        if rv.dtype.startswith("float") or not rv.name.endswith("_unobserved") or is_joint_imputation(rv):
            return False
        others = [other for other in self.model.basic_RVs if other is not rv]
        return rv not in set(ancestors([*others, *self.model.potentials]))

    def _correct_term(self, rv: Tensor, term: Tensor, is_improper: bool) -> Tensor:
        op, value = get_op(rv), strip_dims(self.values[rv])
        if isinstance(op, pm.CAR):
            return _compute_car_density(value, *self.substitute_values(list(op.dist_params(rv.owner))))
        if isinstance(op, pm.ICAR) and not is_improper:
            return _compute_icar_density(
                rv.name, value, *self.substitute_values(list(op.dist_params(rv.owner)))
            )
        if isinstance(op, pm.Interpolated):
            # PyMC evaluates it with SciPy, which JAX cannot trace.
            nodes, densities, _ = (x.ravel() for x in op.dist_params(rv.owner))
            return pt.log(pt.interp(value, nodes, densities, left=0.0, right=0.0))
        if is_joint_imputation(rv):
            return self._split_joint_density(rv, term)
        if isinstance(op, pm.ZeroSumNormal) and self.model.rvs_to_transforms[rv] is not None:
            # The transform makes the sum zero, and PyMC's test of that fails in float32.
            checks = [x for x in ancestors([term]) if _is_check(x) and "n_zerosum_axes" in x.owner.op.msg]
            return graph_replace(term, {check: check.owner.inputs[0] for check in checks}, strict=False)
        is_resizable = rv.name in self.data and rv.type.shape == self.data[rv.name].shape
        if is_resizable and isinstance(op, (pm.Censored, pm.Mixture, pm.Truncated)) and op.ndim_supp == 0:
            # Their components have the shape of the original observations.
            return pm.logp(*self.substitute_values([change_dist_size(rv, value.shape)]), value)
        if is_resizable and term.owner and isinstance(term.owner.op, Alloc):
            return term.owner.inputs[0]  # The term was broadcast to the shape of the original observations.
        return term

    def _split_joint_density(self, rv: Tensor, term: Tensor) -> Tensor:
        """Move a proper density of the missing entries from the likelihood to the prior.

        PyMC puts the whole density on the observed part. The evidence does not depend on the density moved.
        """
        observed, missing = rv.owner.outputs[:2]
        if isinstance(get_op(rv.owner.inputs[0]), SimplexContinuous | pm.ZeroSumNormal):
            raise SiteError(
                f"the entries of {missing.name!r} have a fixed sum, so they cannot be imputed individually"
            )
        values = self.model.rvs_to_values[observed].data
        prior = pm.StudentT.dist(4.0, mu=values.mean(), sigma=values.std() or 1.0)
        log_prior = pm.logp(prior, self.values[missing]).sum()
        return log_prior if rv is missing else term.sum() - log_prior


def _compute_car_density(
    value: Tensor, mean: Tensor, adjacency: Tensor, alpha: Tensor, tau: Tensor, is_valid: Tensor
) -> Tensor:
    """Return the normal log density with precision ``tau (D - alpha W)``, where D holds the row sums of W."""
    adjacency = adjacency.toarray() if isinstance(adjacency.type, SparseTensorType) else adjacency
    adjacency = pt.cast(adjacency.reshape(adjacency.shape[-2:], ndim=2), value.dtype)
    alpha, tau, degrees = alpha.squeeze(), tau.squeeze(), adjacency.sum(0)
    eigenvalues = pt.linalg.eigh(adjacency / pt.sqrt(degrees * degrees[:, None]))[0]
    log_determinant = pt.log(tau * degrees * (1 - alpha * eigenvalues) / (2 * np.pi)).sum()
    residual = value - mean
    quadratic = tau * (residual * (degrees * residual - alpha * (residual @ adjacency))).sum(-1)
    return pt.switch(
        (abs(alpha) < 1) & (tau > 0) & is_valid.all(), (log_determinant - quadratic) / 2, -np.inf
    )


def _compute_icar_density(
    name: str, value: Tensor, adjacency: Tensor, sigma: Tensor, zero_sum_sd: Tensor
) -> Tensor:
    """Return the normal log density of precision ``L / sigma^2 + 1 1' / (n zero_sum_sd)^2``; L: Laplacian."""
    adjacency = adjacency.eval(mode="FAST_COMPILE").astype(float)
    node_count = adjacency.shape[-1]
    adjacency = adjacency.reshape(node_count, node_count)
    if (component_count := connected_components(adjacency)[0]) > 1:
        raise SiteError(
            f"the prior of {name!r} is improper, because its graph W has {component_count} connected "
            f"components; give each component its own pm.ICAR, or declare improper=({name!r},)"
        )
    laplacian = np.diag(adjacency.sum(0)) - adjacency
    constant = (
        np.linalg.slogdet(laplacian + 1 / node_count)[1] - np.log(node_count) - node_count * np.log(2 * np.pi)
    )
    row_indices, column_indices = np.nonzero(np.tril(adjacency))
    sigma, zero_sum_sd = pt.cast(sigma, value.dtype), pt.cast(zero_sum_sd, value.dtype)
    quadratic = ((value[..., row_indices] - value[..., column_indices]) ** 2).sum(-1) / sigma**2
    quadratic += (value.mean(-1) / zero_sum_sd) ** 2
    log_density = (constant - quadratic) / 2 - (node_count - 1) * pt.log(sigma) - pt.log(zero_sum_sd)
    return pt.switch(sigma > 0, log_density, -np.inf)


def _is_check(variable: Tensor) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, CheckParameterValue)


def _is_elementwise(variable: Tensor, scalar_type: type) -> bool:
    return variable.owner is not None and isinstance(
        getattr(variable.owner.op, "scalar_op", None), scalar_type
    )


def _get_constant(variable: Tensor) -> float | None:
    value = get_underlying_scalar_constant_value(variable, raise_not_constant=False)
    return float(value) if isinstance(value, np.ndarray | np.generic) else None


def _find_zero_density_conditions(term: Tensor) -> Iterator[Tensor]:
    """Yield the conditions of the outer switches of `term` under which it is -inf."""
    if _is_elementwise(term, ps.Switch):
        condition, if_true, if_false = term.owner.inputs
        if _get_constant(if_true) == -np.inf:
            yield from _split_condition(condition, ps.OR)
            yield from _find_zero_density_conditions(if_false)
        elif _get_constant(if_false) == -np.inf:
            yield from (pt.eq(part, 0) for part in _split_condition(condition, ps.AND))
            yield from _find_zero_density_conditions(if_true)
        elif _get_constant(if_true) == 0:
            # This branch covers a point of the support, such as a Poisson count of 0 with mean 0.
            yield from _find_zero_density_conditions(if_false)
        else:
            yield from (pt.eq(condition, 0) & part for part in _find_zero_density_conditions(if_false))
    elif term.owner is not None and type(term.owner.op).__name__ in _TRANSPARENT_OPS:
        yield from _find_zero_density_conditions(term.owner.inputs[0])


def _split_condition(condition: Tensor, scalar_type: type) -> list[Tensor]:
    if not _is_elementwise(condition, scalar_type):
        return [condition]
    return [part for operand in condition.owner.inputs for part in _split_condition(operand, scalar_type)]
