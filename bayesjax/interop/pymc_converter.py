"""The assembly of a `Model` from the terms of a PyMC model."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from jax import Array
from pymc.distributions.continuous import PositiveContinuous
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from bayesjax.core.model import Model, Params
from bayesjax.core.observations import Observations
from bayesjax.interop.computations import OutputTrace, make_test_params
from bayesjax.interop.pymc_terms import Op, PyMCModel, Terms, check_observed_shapes, evaluate_shapes, get_op
from bayesjax.interop.pymc_transforms import (
    OrderedPrior,
    build_support,
    covers_support,
    draw_unconstrained,
    find_ordered_mass,
    split_ordered,
)
from bayesjax.interop.pytensor_graphs import Graph, Tensor, Values, list_value_inputs, strip_dims
from bayesjax.interop.sites import (
    ObservedSite,
    SiteError,
    check_broadcast,
    check_data_names,
    declare_structure,
    is_prior_factor,
    summarize_sites,
)

_FLAT_OPS = (pm.Flat, pm.HalfFlat)
# `make_test_params` at these frequencies covers both signs of every coordinate.
_TEST_FREQUENCIES = np.array([1.0, -1.0, 2.4, -2.4, 0.7, -0.7])
_TEST_SCALE = 3.0


def convert_model(model: PyMCModel, improper: Collection[str], normalize_prior: bool) -> Model:
    """Return the `Model` of a `pymc.Model`, with as many of its arrays in `data` as JAX allows."""
    try:
        terms = Terms(model, improper, fixed_names=())
        if size_names := terms.find_size_data():
            terms = Terms(model, improper, size_names)
        return _Converter(terms, improper).convert(normalize_prior)
    except SiteError:
        raise
    except ValueError:
        check_observed_shapes(model)  # PyTensor's shape error names no variable.
        raise
    except TypeError, IndexError, NotImplementedError:
        pass  # JAX may need the values of the data.
    try:
        return _Converter(Terms(model, improper, model.named_vars), improper).convert(normalize_prior)
    except NotImplementedError as error:
        raise ValueError(f"the PyMC model has no JAX translation; use bj.from_numpy: {error}") from error


class _Converter:
    def __init__(self, terms: Terms, improper: Collection[str]) -> None:
        self.terms, self.model, self.improper = terms, terms.model, tuple(improper)
        self.supports = {
            rv.name: build_support(terms, rv, self.model.rvs_to_transforms[rv]) for rv in terms.free_rvs
        }
        self.proper_rvs = [rv for rv in terms.free_rvs if rv.name not in improper]

    def convert(self, normalize_prior: bool) -> Model:
        terms, model = self.terms, self.model
        prior_potentials = self._find_prior_potentials()
        potentials = [potential for potential in model.potentials if potential not in prior_potentials]
        log_prior = self._build_density(terms.free_rvs, prior_potentials)
        log_likelihood = self._build_density(model.observed_RVs, potentials)

        def evaluate_terms(data: Values) -> tuple[Array, Array]:
            params = make_test_params(self.supports, data)
            return log_prior(params, data), log_likelihood(params, data)

        jax.eval_shape(evaluate_terms, terms.data)
        terms.check_observed_values()
        parent_names = self._find_parents(log_prior)
        is_normalized = all([self._check_transform(rv, normalize_prior) for rv in self.proper_rvs])
        is_normalized = (
            is_normalized
            and not prior_potentials
            and all(map(self._has_normalized_density, terms.free_rvs))
            and (not parent_names or self._has_valid_arguments(log_prior))
        )
        ordered_rvs = [rv for rv in self.proper_rvs if split_ordered(model.rvs_to_transforms[rv])[1]]
        log_masses = {rv.name: find_ordered_mass(terms, rv, self.supports) for rv in ordered_rvs}
        if None in log_masses.values():
            # If the order is the only cause of missing mass, divide by a numerical estimate of it.
            normalize_prior, is_normalized = normalize_prior or is_normalized, False
        log_prior = dataclasses.replace(
            log_prior,
            constant=-sum(mass for mass in log_masses.values() if isinstance(mass, float)),
            ordered_priors=tuple(mass for mass in log_masses.values() if isinstance(mass, OrderedPrior)),
        )
        return Model(
            self.supports,
            log_prior,
            log_likelihood,
            terms.data,
            None,
            self.improper,
            {name: axes for name, axes in model.named_vars_to_dims.items() if name in self.supports},
            {axis: labels for axis, labels in model.coords.items() if labels is not None},
            normalize_prior=normalize_prior,
            prior_is_normalized=is_normalized,
            describe_observations=None if potentials else self._build_reader(log_likelihood.graph),
            structure=declare_structure(self.supports, parent_names),
        )

    def _build_density(self, rvs: list[Tensor], potentials: list[Tensor]) -> _LogDensity:
        terms = self.terms
        outputs = [*(terms.values[rv] for rv in rvs), *(terms.log_densities[rv] for rv in rvs), *potentials]
        data_types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in terms.data.items()}
        shapes = evaluate_shapes(terms.shape_graph, terms.data)
        return _LogDensity(
            terms.build_graph(outputs), [rv.name for rv in rvs], data_types, terms.shape_graph, shapes
        )

    def _find_prior_potentials(self) -> list[Tensor]:
        terms, potentials = self.terms, self.model.potentials
        if not potentials:
            return []
        observed = [terms.values[rv] for rv in self.model.observed_RVs]
        graph = terms.build_graph([*potentials, *observed])
        trace = OutputTrace(lambda params, data: graph(data | params), terms.shapes, terms.data)
        arrays = trace.select(trace.outputs[len(potentials) :]).get_arrays(terms.data)
        flat_names = [rv.name for rv in self.proper_rvs if isinstance(get_op(rv), _FLAT_OPS)]
        return [
            potential
            for potential, output in zip(potentials, trace.outputs, strict=False)
            if is_prior_factor(
                trace.select(output),
                terms.data,
                arrays or [np.empty(0)] * len(observed),
                terms.shapes,
                flat_names,
            )
        ]

    def _check_transform(self, rv: Tensor, normalize_prior: bool) -> bool:
        """Return whether the transform, apart from an order, is known to keep the whole prior of `rv`."""
        transform = split_ordered(self.model.rvs_to_transforms[rv])[0]
        if covers_support(rv, transform):
            return True
        draws = None if normalize_prior else draw_unconstrained(rv, transform)
        if draws is not None and (mass := 1 - np.isnan(draws).reshape(len(draws), -1).any(1).mean()) < 1:
            raise SiteError(
                f"the transform of {rv.name!r} truncates its prior, leaving a mass of about "
                f"{mass:.3g}; use pm.Truncated, or pass normalize_prior=True"
            )
        return False

    def _list_distributions(self, rv: Tensor) -> list[Op]:
        """Return the operation of `rv`, then those of the unnamed distributions that it is built from."""
        others = set(self.model.basic_RVs) - {rv}
        variables = (x for x in ancestors([rv], blockers=others) if x.owner is not None and x not in others)
        return [
            op for op in map(get_op, variables) if isinstance(op, RandomVariable | pm.SymbolicRandomVariable)
        ]

    def _has_normalized_density(self, rv: Tensor) -> bool:
        """Whether the log density of `rv` has mass 1 for all valid arguments."""
        op, *components = self._list_distributions(rv)
        if rv.name in self.improper or any(isinstance(part, pm.CAR | pm.ICAR) for part in components):
            return False
        if "LKJCholeskyCov" in type(op).__name__:
            return all(
                isinstance(part, PositiveContinuous) and _is_library_density(part) for part in components
            )
        return all(map(_is_library_density, [op, *components]))

    def _find_parents(self, log_prior: _LogDensity) -> set[str]:
        """Return the parameters on whose values the log density of another parameter depends."""
        log_densities = zip(log_prior.names, log_prior.graph.outputs[len(log_prior.names) :], strict=False)
        inputs = {root for name, term in log_densities for root in list_value_inputs(term) - {name}}
        return inputs & self.supports.keys()

    def _has_valid_arguments(self, log_prior: _LogDensity) -> bool:
        """Whether no parameter makes another's prior invalid, as a scale with a normal prior would."""

        def evaluate_prior(frequency: Array, data: Values) -> Array:
            return log_prior(make_test_params(self.supports, data, frequency, _TEST_SCALE), data)

        log_priors = jax.jit(jax.vmap(evaluate_prior, (0, None)))(_TEST_FREQUENCIES, self.terms.data)
        return bool(np.isfinite(log_priors).all())

    def _build_reader(self, likelihood: Graph) -> _ObservationReader | None:
        outputs, is_measure_known = [], True
        for rv in self.model.observed_RVs:
            value, components = strip_dims(self.terms.values[rv]), self._list_distributions(rv)
            is_discrete = pt.constant(not rv.dtype.startswith("float"))
            if isinstance(components[0], pm.Censored):
                is_discrete |= pt.eq(value, rv.owner.inputs[1]) | pt.eq(value, rv.owner.inputs[2])
            elif "Hurdle" in type(components[0]).__name__:
                is_discrete |= pt.eq(value, 0)
            elif rv.dtype.startswith("float"):
                is_measure_known &= all(map(_is_library_density, components))
            outputs += [value, is_discrete]
        graph = self.terms.build_graph(outputs)
        if not outputs or {root.name for root in graph.inputs} & self.terms.shapes.keys():
            return None
        constants = [
            x.data for x in ancestors(likelihood.outputs) if isinstance(x, pt.TensorConstant) and x.ndim
        ]
        return _ObservationReader(graph, is_measure_known, constants)


def _is_library_density(op: Op) -> bool:
    """Whether PyMC defines the distribution, and it is proper and has no point masses."""
    is_from_library = type(op).__module__.startswith(("pymc.distributions.", "pytensor.tensor.random."))
    return is_from_library and not isinstance(op, (*_FLAT_OPS, pm.Censored, pm.DiracDelta))


@dataclasses.dataclass(frozen=True, eq=False)
class _LogDensity:
    """The sum of some variables' log densities and of potentials.

    Attributes:
        graph: The values of the variables `names`, then their log densities, then the potentials.
        data_types: The shapes and dtypes of the data at conversion.
        shapes: The value of `shape_graph` at conversion.
        ordered_priors: The priors to divide by a mass that depends on the data.
    """

    graph: Graph
    names: list[str]
    data_types: dict[str, jax.ShapeDtypeStruct]
    shape_graph: Graph
    shapes: list[tuple[int, ...]]
    constant: float = 0.0
    ordered_priors: tuple[OrderedPrior, ...] = ()

    def __call__(self, params: Params, data: Values) -> Array:
        self._check_shapes(data)
        outputs = self.graph(data | params)
        values, terms = outputs[: len(self.names)], outputs[len(self.names) :]
        for name, value, term in zip(self.names, values, terms, strict=False):
            is_resized = name in data and jnp.shape(value) != self.data_types[name].shape
            check_broadcast(name, jnp.shape(value), jnp.shape(term), may_repeat=not is_resized)
        total = sum(map(jnp.sum, terms), jnp.asarray(self.constant, float))
        for name, array in data.items():
            is_float = jnp.issubdtype(jnp.result_type(array), jnp.floating)
            if is_float and self.data_types[name].dtype.kind != "f":
                # The graph would truncate these values to integers.
                total = jnp.where(jnp.all(array == jnp.round(array)), total, jnp.nan)
        return total - sum(prior.compute_log_mass(data) for prior in self.ordered_priors)

    def _check_shapes(self, data: Values) -> None:
        check_data_names(data, self.data_types)
        resized_names = [
            name for name, array in data.items() if jnp.shape(array) != self.data_types[name].shape
        ]
        ones: Values = {name: np.broadcast_to(1, jnp.shape(array)) for name, array in data.items()}
        if resized_names and evaluate_shapes(self.shape_graph, ones) != self.shapes:
            raise SiteError(
                f"the new shapes of {resized_names} change the shapes of the parameters; call pm.set_data "
                "and convert the model again"
            )


@dataclasses.dataclass(frozen=True, eq=False)
class _ObservationReader:
    """``data -> Observations``. `graph` gives each observed value and whether it has a probability mass."""

    graph: Graph
    is_measure_known: bool
    constants: list[np.ndarray]

    def __call__(self, data: Values) -> Observations | None:
        outputs = self.graph.evaluate(data)
        sites = [
            ObservedSite(values, is_discrete if self.is_measure_known else None)
            for values, is_discrete in zip(outputs[::2], outputs[1::2], strict=True)
        ]
        return summarize_sites(sites, [*data.values(), *self.constants])
