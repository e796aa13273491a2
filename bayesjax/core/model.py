"""A model: parameters, prior, likelihood and data."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.tree_util import Partial, PyTreeDef
lazy from numpyro.distributions import Distribution

from bayesjax.core import priors as prior_functions
from bayesjax.core.bare_density import split_log_density
from bayesjax.core.density import Density
from bayesjax.core.inputs import ColumnsByPath, as_data, as_scalar, check_positive, restore_column_order
from bayesjax.core.labels import Labels, LabelsByName
from bayesjax.core.observations import Observations
from bayesjax.core.prior_extrapolation import compute_free_log_prior
from bayesjax.core.structure import ModelStructure
from bayesjax.core.supports import Support
from bayesjax.numerics.chunking import footprint
from bayesjax.numerics.control import is_concrete, is_tracing
from bayesjax.numerics.shared_programs import share_program
from bayesjax.numerics.snapshots import Signature, Trace, capture, remove_snapshots
from bayesjax.numerics.types import PyTree, Real
from bayesjax.numerics.variates import get_example_key

type Params = dict[str, Array]
type LogDensity = Callable[[Params, PyTree], PyTree]
# The names of the parameters, and the values of `_STATIC_FIELDS`.
type _StaticData = tuple[tuple[str, ...], tuple[Hashable, ...]]

_FUNCTION_FIELDS = ("log_prior", "log_likelihood", "sample_prior")
_STATIC_FIELDS = ("improper", "normalize_prior", "prior_is_normalized")


class ModelSignature(NamedTuple):
    """The pytree structure and leaf types of a model, and the current float dtype."""

    tree: PyTreeDef
    leaf_types: tuple[ShapedArray, ...]
    dtype: np.dtype


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model(Density):
    """A Bayesian model, whose evidence is ``Z = integral of likelihood(theta) prior(theta) d theta``.

    Estimators see one flat, unconstrained vector: the parameters in the order declared, each mapped through
    its support's bijection. The Jacobians are added for you. The functions are traced here, so the model
    keeps the values that their globals, attributes and closure variables have now.

    Args:
        params: The support of each parameter, by name.
        log_prior: ``(params, data) -> scalar``, normalised, on the constrained scale.
        log_likelihood: ``(params, data) -> scalar``, constants included.
        data: Any pytree of arrays, hyperparameters included. New data of the same shape compiles nothing.
        sample_prior: ``(key, data) -> params``. Optional; it helps to find every mode.
        improper: The parameters whose prior is intentionally improper.
        dims: Names for the axes of each parameter, as in ArviZ. They and `coords` label the draws.
        coords: The labels along each named axis.
        normalize_prior: Whether to divide the prior by its estimated mass, whose error counts in `stderr`.
        prior_is_normalized: Set by front ends whose prior has mass 1 by construction, which skips its check.
        describe_observations: Set by front ends: ``data -> observations``, for `compare`.
        structure: Set by front ends: the known structure of the model, which is then not detected.

    Examples:
        >>> from jax.scipy.stats import norm
        >>> model = bj.Model(
        ...     params={"mean": bj.real()},
        ...     log_prior=lambda params, y: norm.logpdf(params["mean"]),
        ...     log_likelihood=lambda params, y: norm.logpdf(y, params["mean"]).sum(),
        ...     data=[0.3, 1.2],
        ... )
        >>> model
        Model(mean: ())
    """

    params: Mapping[str, Support]
    log_prior: LogDensity
    log_likelihood: LogDensity
    data: PyTree = None
    sample_prior: Callable[[Array, PyTree], Params] | None = None
    improper: tuple[str, ...] = ()
    # Labels are not part of the pytree, so that new ones compile nothing.
    dims: LabelsByName | None = None
    coords: LabelsByName | None = None
    _: dataclasses.KW_ONLY
    normalize_prior: bool = False
    prior_is_normalized: bool = False
    describe_observations: Callable[[PyTree], Observations | None] | None = None
    structure: ModelStructure = dataclasses.field(default_factory=ModelStructure)
    # The column labels of the frames in `data`, to which `with_data` aligns new frames.
    data_columns: ColumnsByPath | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.params, Mapping) or not self.params:
            raise ValueError(
                "params must be a dict with at least one parameter, such as {'beta': bj.real(3)}"
            )
        for name, support in self.params.items():
            if not isinstance(support, Support):
                raise ValueError(f"params[{name!r}] must be a support such as bj.real(3); got {support!r}")
        improper = {self.improper} if isinstance(self.improper, str) else set(self.improper)
        if unknown := improper - set(self.params):
            raise ValueError(f"improper names {sorted(unknown)}, which params does not have")
        data, data_columns = restore_column_order(self.data, self.data_columns or {})
        fields = {
            "params": dict(self.params),
            "data": as_data(data, coords=dict(self.labels.coords)),
            "data_columns": data_columns,
            "improper": tuple(sorted(improper)),
        }
        for name in _FUNCTION_FIELDS:
            function = getattr(self, name)
            if callable(function):
                # A Partial is a pytree: the function is static, and any arrays bound to it are leaves.
                fields[name] = function if isinstance(function, Partial) else Partial(function)
            elif function is not None or name != "sample_prior":
                raise ValueError(f"{name} must be a function; got {function!r}")
        vars(self).update(fields)
        vars(self).update(vars(self._map_functions(capture)))

    @staticmethod
    def from_priors(
        priors: Mapping[str, Distribution],
        log_likelihood: LogDensity,
        data: PyTree = None,
        *,
        normalize_prior: bool = False,
    ) -> Model:
        """A model with independent NumPyro priors, which give the supports, density and sampler.

        Examples:
            >>> import numpyro.distributions as dist
            >>> priors = {"rate": dist.Gamma(2.0, 1.0)}
            >>> bj.Model.from_priors(priors, lambda p, y: dist.Poisson(p["rate"]).log_prob(y).sum(), [3, 1])
            Model(rate: ())
        """
        params = prior_functions.get_supports(priors)
        priors = as_data(dict(priors), "priors")
        sampler = (
            Partial(prior_functions.sample_prior, priors) if prior_functions.can_sample(priors) else None
        )
        return Model(
            params,
            Partial(prior_functions.compute_log_prior, priors),
            log_likelihood,
            data,
            sampler,
            normalize_prior=normalize_prior,
            prior_is_normalized=prior_functions.is_normalized(priors),
        )

    @staticmethod
    def from_log_density(log_density: Callable[[PyTree], PyTree], position: PyTree) -> Model:
        """A model from a blackjax-style function of an unconstrained position; Z is its integral.

        Args:
            log_density: ``position -> scalar``: prior, likelihood and Jacobians together.
            position: Any position. A dict of arrays keeps its names; one array is named "position", and
                any other pytree is flattened under that name. The search for modes is centred on it.

        Examples:
            >>> bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(3))
            Model(position: (3,))
        """
        structure = ModelStructure(has_separate_prior=False)
        return Model(*split_log_density(log_density, position), prior_is_normalized=True, structure=structure)

    @staticmethod
    def from_loss(
        priors: Mapping[str, Distribution], loss: LogDensity, data: PyTree = None, rate: Real = 1.0
    ) -> Model:
        """A generalised posterior, ``prior(theta) exp(-rate loss(theta, data))``; Z is its integral.

        Reference: Bissiri, Holmes and Walker (2016), A general framework for updating belief distributions,
        JRSS B 78.

        Examples:
            >>> import numpyro.distributions as dist
            >>> bj.Model.from_loss({"median": dist.Normal()}, lambda p, y: abs(y - p["median"]).sum(), [1, 4])
            Model(median: ())
        """
        return Model.from_priors(priors, loss, data)._scale_likelihood(-check_positive(rate, "rate"))

    def tempered(self, temperature: Real) -> Model:
        """The model with its likelihood raised to the power `temperature`, in which Z is differentiable.

        Reference: Grunwald and van Ommen (2017), Inconsistency of Bayesian inference for misspecified linear
        models, and a proposal for repairing it, Bayesian Analysis 12.

        Examples:
            >>> import numpyro.distributions as dist
            >>> model = bj.Model.from_priors({"x": dist.Normal()}, lambda p, data: -3.0).tempered(0.5)
            >>> float(model.log_likelihood({"x": 0.0}, None))
            -1.5
        """
        return self._scale_likelihood(check_positive(temperature, "temperature"))

    def with_data(self, data: PyTree) -> Model:
        """A new model with the same functions on other data. A frame's columns keep their earlier order."""
        model = self._with(data=data)
        if is_tracing() or model.data is None:
            return model
        return model._map_functions(
            lambda function, *examples: capture(remove_snapshots(function), *examples)
        )

    def share_programs(self, only_tracers: bool = False) -> Model:
        """An equivalent model for this data's shapes and the current precision that reuses compiled code."""
        return self._map_functions(functools.partial(share_program, only_tracers=only_tracers))

    def compute_fingerprint(self) -> str:
        """A digest of the density's operations and constants, without `data`, equal in every process."""

        def compute_terms(point: Array, data: PyTree) -> tuple[Array, Array]:
            model = copy.copy(self)
            vars(model)["data"] = data
            params, log_jacobian = model.constrain_with_jacobian(point)
            return self.log_prior(params, data) + log_jacobian, self.log_likelihood(params, data)

        point = jax.ShapeDtypeStruct((self.dim,), jnp.result_type(float))
        return Trace(compute_terms, Signature.from_arguments((point, self.data))).digest

    def _map_functions(self, transform: Callable[..., Partial]) -> Model:
        """Return a copy with ``transform(function, *example_arguments)`` in place of each function."""
        model = copy.copy(self)
        examples: dict[str, jax.ShapeDtypeStruct] = {}
        vars(model)["params"] = supports = dict(self.params)
        for name, support in self.params.items():
            if isinstance(support.depends, Partial):
                supports[name] = dataclasses.replace(
                    support, depends=transform(support.depends, dict(examples), self.data)
                )
            examples[name] = jax.ShapeDtypeStruct(support.shape, np.float64)
        for name in _FUNCTION_FIELDS:
            if (function := getattr(self, name)) is not None:
                example = get_example_key() if name == "sample_prior" else examples
                vars(model)[name] = transform(function, example, self.data)
        return model

    def _scale_likelihood(self, factor: Real) -> Model:
        return self._with(
            log_likelihood=Partial(_compute_scaled_likelihood, self.log_likelihood, factor),
            structure=dataclasses.replace(self.structure, conjugacy=None),
        )

    def _with(self, **changes: PyTree) -> Model:
        return dataclasses.replace(self, **changes)

    @property
    def observations(self) -> Observations | None:
        """A summary of the observed values; None if the front end gives none or `data` is traced."""
        if self.describe_observations is None or not is_concrete(self.data):
            return None
        return self.describe_observations(self.data)

    @property
    def improper_sizes(self) -> tuple[int, ...]:
        """The number of free coordinates of each parameter in `improper`."""
        return tuple(self.params[name].size for name in self.improper)

    @property
    def labels(self) -> Labels:
        """`dims` and `coords`, for `Draws`."""
        return Labels.from_mappings(
            self.dims, self.coords, {name: s.shape for name, s in self.params.items()}
        )

    @property
    def is_constrained(self) -> np.ndarray:
        """A mask of the coordinates of the parameters whose support is not the real line."""
        return np.concatenate(
            [np.full(support.size, not support.is_real) for support in self.params.values()]
        )

    @property
    def dim(self) -> int:
        """The length of the unconstrained vector."""
        return sum(support.size for support in self.params.values())

    @property
    def slices(self) -> dict[str, slice]:
        """The index range of each parameter in the unconstrained vector."""
        ends = np.cumsum([support.size for support in self.params.values()]).tolist()
        return {
            name: slice(end - s.size, end) for (name, s), end in zip(self.params.items(), ends, strict=True)
        }

    def constrain(self, point: Array) -> Params:
        """The parameters for one unconstrained vector."""
        return self.constrain_with_jacobian(point)[0]

    def unconstrain(self, params: Params) -> Array:
        """The unconstrained vector for one set of parameters."""
        earlier: Params = {}
        parts = []
        for name, support in self.params.items():
            value = jnp.asarray(params[name], float)
            parts.append(support.unconstrain(value, earlier, self.data))
            earlier = earlier | {name: value}
        return jnp.concatenate(parts)

    @jax.jit
    def free_log_prior(self, point: Array) -> Array:
        """The log prior of one unconstrained vector, Jacobian included."""
        return compute_free_log_prior(self, point)

    @jax.jit
    def log_density(self, point: Array) -> Array:
        """The log of likelihood times prior at one unconstrained vector, Jacobian included."""
        log_prior = self.free_log_prior(point)
        log_likelihood = as_scalar(self.log_likelihood(self.constrain(point), self.data), "log_likelihood")
        # The likelihood need not be defined where the prior is zero.
        return jnp.where(log_prior == -jnp.inf, -jnp.inf, log_prior + log_likelihood)

    @property
    def footprint(self) -> int:
        return _count_peak_elements(self.signature)

    @property
    def differentiable(self) -> bool:
        """Whether JAX can take the reverse-mode gradient of the density."""
        return _is_differentiable(self.signature)

    def constrain_with_jacobian(self, point: Array) -> tuple[Params, Array]:
        """Like `constrain`, with the log Jacobian determinant."""
        params: Params = {}
        log_jacobian = jnp.zeros(())
        for name, indices in self.slices.items():
            params[name], term = self.params[name].constrain(point[indices], params, self.data)
            log_jacobian += term
        return params, log_jacobian

    @property
    def signature(self) -> ModelSignature:
        """Equal for two models that share compiled code."""
        leaves, structure = jax.tree.flatten(self)
        return ModelSignature(structure, tuple(map(jax.typeof, leaves)), jnp.result_type(float))

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], _StaticData]:
        functions = (getattr(self, name) for name in _FUNCTION_FIELDS)
        children = (tuple(self.params.values()), *functions, self.data, self.structure)
        return children, (tuple(self.params), tuple(getattr(self, name) for name in _STATIC_FIELDS))

    @classmethod
    def tree_unflatten(cls, static_data: _StaticData, children: tuple[PyTree, ...]) -> Model:
        (names, settings), (supports, *fields) = static_data, children
        model = object.__new__(cls)
        vars(model).update(zip((*_FUNCTION_FIELDS, "data", "structure"), fields, strict=True))
        vars(model).update(params=dict(zip(names, supports, strict=True)))
        vars(model).update(zip(_STATIC_FIELDS, settings, strict=True))
        return model

    def __repr__(self) -> str:
        return f"Model({', '.join(f'{name}: {support.shape}' for name, support in self.params.items())})"


def build_abstract_arguments(signature: ModelSignature) -> tuple[jax.ShapeDtypeStruct, Model]:
    """Return a point and a model that hold only the shapes and dtypes of `signature`."""
    leaves = (jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in signature.leaf_types)
    model = signature.tree.unflatten(leaves)
    return jax.ShapeDtypeStruct((model.dim,), signature.dtype), model


def _evaluate_density(point: Array, model: Model) -> Array:
    return model.log_density(point)


@functools.lru_cache(maxsize=256)
def _count_peak_elements(signature: ModelSignature) -> int:
    return footprint(_evaluate_density, *build_abstract_arguments(signature))


@functools.lru_cache(maxsize=256)
def _is_differentiable(signature: ModelSignature) -> bool:
    _count_peak_elements(signature)  # A density that cannot be traced at all must raise its own error.
    try:
        jax.eval_shape(jax.grad(_evaluate_density), *build_abstract_arguments(signature))
    except ValueError, TypeError, NotImplementedError:
        return False
    return True


def _compute_scaled_likelihood(log_likelihood: Partial, factor: Array, params: Params, data: PyTree) -> Array:
    return factor * as_scalar(log_likelihood(params, data), "log_likelihood")
