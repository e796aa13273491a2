"""Empirical Bayes and prior sensitivity, from the gradient of the evidence in the hyperparameters."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
lazy import optax

from bayesjax.comparison.table import check_comparable, describe_strength
from bayesjax.core.boundary import entry_point, unwrap_entry_point
from bayesjax.core.display import Displayed, Table, collect_advice, format_estimate
from bayesjax.core.evidence import Evidence
from bayesjax.core.extras import ExternalObject, import_optional
from bayesjax.core.inputs import as_data, as_floats, check_count, check_key
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import check_model
from bayesjax.core.status import Status, get_first_failure, is_reliable
from bayesjax.numerics import variates
from bayesjax.numerics.control import copy_to_host, get_array_module, run_while, select_tree
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.shared_programs import trace_function
from bayesjax.numerics.types import Boolean, Integer, NumericArray, PyTree, Real
from bayesjax.planning.evidence import evidence

# A `Model`, or a `bj.sun` posterior with an `evidence` method.
type EvidenceSource = ExternalObject

# The search has converged when this many steps have not raised the evidence by a tenth of `tol`.
_MAX_STALLED_STEPS = 15


@frozen
class EmpiricalBayes(Displayed):
    """The result of `empirical_bayes`.

    Attributes:
        hyperparameters: The maximiser, in the structure of the start.
        evidence: An independent estimate there. It is optimistic, since the prior was fitted to the data.
        history: log Z at each step, and NaN after the last.
        status: NOT_CONVERGED if the evidence was still increasing at the last step.
    """

    hyperparameters: PyTree
    evidence: Evidence
    history: NumericArray
    status: Integer

    def _table(self) -> Table:
        paths = jax.tree.leaves_with_path(self.hyperparameters)
        rows = [
            (
                jax.tree_util.keystr(path) or "value",
                np.round(x, 4) if np.size(x) <= 6 else f"shape {np.shape(x)}",
            )
            for path, x in paths
        ]
        title = f"Empirical Bayes: log Z = {format_estimate(self.evidence.log_z, self.evidence.stderr)}"
        return Table(title, ["hyperparameter", "best"], rows, collect_advice(self.status))


@frozen
class Sensitivity(Displayed):
    """The result of `prior_sensitivity`: arrays with an entry for each setting, NaN where not reliable.

    Attributes:
        settings: The hyperparameters.
        log_bayes_factor: In favour of the numerator.
        stderr: Its standard error.
        gradient: Its derivative in the hyperparameters, in the structure of `settings`.
        status: `Status` codes.
    """

    settings: PyTree
    log_bayes_factor: NumericArray
    stderr: NumericArray
    gradient: PyTree
    status: Integer

    def to_frame(self) -> ExternalObject:
        """A pandas frame, with one row for each setting."""
        return import_optional("pandas").DataFrame(self._get_columns())

    def _get_columns(self) -> dict[str, PyTree]:
        def name_leaves(tree: PyTree, prefix: str) -> dict[str, PyTree]:
            paths = jax.tree.leaves_with_path(tree)
            return {prefix + jax.tree_util.keystr(path): list(leaf) for path, leaf in paths}

        estimates = {"log_bayes_factor": self.log_bayes_factor, "stderr": self.stderr}
        return name_leaves(self.settings, "setting") | estimates | name_leaves(self.gradient, "gradient")

    def _table(self) -> Table:
        columns = self._get_columns()
        rows = [
            (*(np.array2string(np.asarray(cell), precision=4) for cell in cells), describe_strength(value))
            for value, *cells in zip(self.log_bayes_factor, *columns.values(), strict=True)
        ]
        return Table("", [*columns, "evidence"], rows, collect_advice(self.status))


class _SearchState(NamedTuple):
    step: Integer
    position: PyTree
    optimizer_state: PyTree
    best: PyTree
    max_log_z: Real
    last_improvement_step: Integer
    history: NumericArray


@entry_point
def empirical_bayes(
    key: Array,
    build: Callable[[PyTree], EvidenceSource],
    start: PyTree,
    *,
    optimizer: ExternalObject = None,
    num_steps: int = 200,
    tol: float = 0.01,
) -> EmpiricalBayes:
    """Maximise ``log Z(h)`` over hyperparameters h, by its gradient ``E_posterior[d log p(y, theta) / dh]``.

    Every step uses the same key, so the objective is smooth. A step that ends at an unreliable estimate
    is halved.

    Args:
        key: A PRNG key.
        build: Maps hyperparameters to a `Model` or a `bj.sun` posterior. JAX must be able to trace it.
        start: Any pytree of numbers. They are not constrained, so pass the logarithm of a scale.
        optimizer: ExternalObject optax optimiser that needs only gradients. By default Rprop, which adapts a
            step size for each entry.
        num_steps: The limit on steps.
        tol: The standard error of each estimate.

    Reference: MacKay (1992), Bayesian interpolation, Neural Computation 4.

    Examples:
        >>> import numpyro.distributions as dist
        >>> likelihood = lambda params, y: dist.Normal(params["x"]).log_prob(y)
        >>> build = lambda sd: bj.Model.from_priors({"x": dist.Normal(0, sd)}, likelihood, 3.0)
        >>> round(float(bj.empirical_bayes(jax.random.key(0), build, 1.0).hyperparameters), 1)  # sqrt(8)
        2.8
    """
    xp, num_steps = get_array_module(), check_count(num_steps, "num_steps")
    start = _convert_settings(start, "start")
    build = _trace_builder(build, start)
    _check_builder(key, build, start, "build")
    optimizer = _get_default_optimizer() if optimizer is None else optimizer

    def run_step(old: _SearchState) -> _SearchState:
        result, gradient = copy_to_host(_estimate_with_gradient(key, build, old.position, tol))
        is_valid = result.reliable & xp.stack([xp.isfinite(x).all() for x in jax.tree.leaves(gradient)]).all()
        value = xp.where(is_valid, result.raw_log_z, -np.inf)
        best = select_tree(is_valid & (value > old.max_log_z - result.stderr), old.position, old.best)
        midpoint = jax.tree.map(lambda current, best: (current + best) / 2, old.position, best)
        position, state = select_tree(
            is_valid,
            _take_ascent_step(optimizer, gradient, old.optimizer_state, old.position),
            (midpoint, old.optimizer_state),
        )
        improvement_step = xp.where(
            (value > old.max_log_z + tol / 10) | (~is_valid & (old.max_log_z > -np.inf)),
            old.step,
            old.last_improvement_step,
        )
        max_log_z = xp.where(improvement_step == old.step, xp.maximum(value, old.max_log_z), old.max_log_z)
        history = xp.where(np.arange(num_steps) == old.step, result.log_z, old.history)
        return _SearchState(old.step + 1, position, state, best, max_log_z, improvement_step, history)

    def is_improving(search: _SearchState) -> Boolean | bool:
        return (search.step == 0) | (
            (search.step - search.last_improvement_step <= _MAX_STALLED_STEPS) & (search.max_log_z > -np.inf)
        )

    integer, real = np.zeros((), jnp.result_type(int)), np.zeros((), jnp.result_type(float))
    state = optimizer.init(start)
    first = _SearchState(
        integer, start, state, start, real - np.inf, integer, np.full(num_steps, np.nan, real.dtype)
    )
    last = run_while(lambda search: is_improving(search) & (search.step < num_steps), run_step, first)
    result = _estimate_evidence(variates.fold_in(key, 1), _call_builder(build, last.best), tol)
    status = get_first_failure(
        (~result.reliable, result.status),
        (is_improving(last) | (last.max_log_z == -np.inf), Status.NOT_CONVERGED),
    )
    return EmpiricalBayes(last.best, result, last.history, status)


@entry_point
def prior_sensitivity(
    key: Array, numerator: EvidenceSource, denominator: EvidenceSource, settings: PyTree, *, tol: float = 0.01
) -> Sensitivity:
    """``log Z_numerator(h) - log Z_denominator(h)`` and its derivative, at each setting h of the priors.

    Args:
        key: A PRNG key.
        numerator: A function from hyperparameters to a `Model` or a `bj.sun` posterior, which JAX must be
            able to trace; or a model that does not depend on them.
        denominator: The same.
        settings: A list of numbers, or a pytree of arrays with a leading axis of settings.
        tol: The standard error of each evidence.

    Reference: Sinharay and Stern (2002), On the sensitivity of Bayes factors to the prior distributions, The
    American Statistician 56.

    Examples:
        >>> import numpyro.distributions as dist
        >>> likelihood = lambda params, y: dist.Normal(params["x"]).log_prob(y)
        >>> wide = lambda sd: bj.Model.from_priors({"x": dist.Normal(0, sd)}, likelihood, 3.0)
        >>> bj.prior_sensitivity(jax.random.key(0), wide, wide(1.0), [2.0, 100.0]).log_bayes_factor.round(1)
        array([ 0.9, -2. ])
    """
    xp, settings = get_array_module(), _convert_settings(settings, "settings")
    counts = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(settings)}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError("settings must have a leading axis of the same length in each array")
    setting_list = [
        jax.tree.map(lambda leaf, index=index: leaf[index], settings) for index in range(counts.pop()[0])
    ]

    def estimate_curve(source: EvidenceSource, name: str, stream_index: int) -> tuple[Evidence, PyTree]:
        stream_key = variates.fold_in(key, stream_index)
        if callable(source):
            source = _trace_builder(source, setting_list[0])
            _check_builder(stream_key, source, setting_list[0], name)
            pairs = [
                copy_to_host(_estimate_with_gradient(stream_key, source, setting, tol))
                for setting in setting_list
            ]
        else:
            pairs = [
                (
                    _drop_details(_estimate_evidence(stream_key, source, tol)),
                    jax.tree.map(xp.zeros_like, setting_list[0]),
                )
            ] * len(setting_list)
        return jax.tree.map(lambda *leaves: xp.stack(leaves), *pairs)

    check_key(key)
    (first_result, first_gradient), (second_result, second_gradient) = (
        estimate_curve(numerator, "numerator", 0),
        estimate_curve(denominator, "denominator", 1),
    )
    check_comparable({"numerator": first_result, "denominator": second_result})
    status = xp.maximum(first_result.status, second_result.status)
    nan_mask = xp.where(is_reliable(status), 0, np.nan)
    gradient = jax.tree.map(
        lambda first, second: ((first - second).T + nan_mask).T, first_gradient, second_gradient
    )
    return Sensitivity(
        settings,
        first_result.log_z - second_result.log_z,
        xp.hypot(first_result.stderr, second_result.stderr),
        gradient,
        status,
    )


def _convert_settings(tree: PyTree, name: str) -> PyTree:
    return jax.tree.map(lambda leaf: as_floats(leaf, name), as_data(tree, name))


def _check_builder(key: Array, build: object, setting: PyTree, name: str) -> None:
    check_key(key)
    model = _call_builder(build, setting) if callable(build) else None
    if isinstance(model, Model):
        check_model(key, model)
    elif not callable(getattr(model, "evidence", None)):
        raise ValueError(f"{name} must be a function that returns a Model or a bj.sun posterior")


def _trace_builder(build: object, setting: PyTree) -> EvidenceSource:
    """Trace `build`, if it is a function, once for all settings, with its free variables' current values."""
    if not callable(build):
        return build

    def build_without_closures(setting: PyTree) -> EvidenceSource:
        model = build(setting)
        if not isinstance(model, Model) and not callable(getattr(model, "evidence", None)):
            return None
        return model.share_programs(only_tracers=True) if isinstance(model, Model) else model

    return trace_function(Partial(build_without_closures), setting)


@jax.jit
def _call_builder(build: Partial, setting: PyTree) -> EvidenceSource:
    return build(setting)


def _estimate_evidence(key: Array, source: EvidenceSource, tol: float) -> Evidence:
    if isinstance(source, Model) or not hasattr(source, "evidence"):
        return unwrap_entry_point(evidence)(key, source, tol=tol)
    return source.evidence(key, tol=tol)


def _drop_details(result: Evidence) -> Evidence:
    return Evidence(
        result.raw_log_z,
        result.stderr,
        result.status,
        ("auto",),
        improper=result.improper,
        improper_sizes=result.improper_sizes,
    )


def _estimate_with_gradient(
    key: Array, build: Callable[[PyTree], EvidenceSource], setting: PyTree, tol: float
) -> tuple[Evidence, PyTree]:
    def compute_log_z(setting: PyTree) -> tuple[Array, Evidence]:
        result = _estimate_evidence(key, _call_builder(build, setting), tol)
        return result.raw_log_z, _drop_details(result)

    return jax.grad(compute_log_z, has_aux=True)(setting)[::-1]


@functools.cache
def _get_default_optimizer() -> ExternalObject:
    rprop = optax.scale_by_rprop(0.1, max_step_size=1e6)

    def update(gradient: PyTree, state: PyTree, position: PyTree) -> tuple[PyTree, PyTree]:
        # optax returns each step one call late, which makes it oscillate; its state has the current step.
        state = rprop.update(gradient, state)[1]
        return jax.tree.map(jnp.negative, state.prev_updates), state

    return optax.GradientTransformation(rprop.init, update)


@jax.jit(static_argnums=0)
def _take_ascent_step(
    optimizer: ExternalObject, gradient: PyTree, state: PyTree, position: PyTree
) -> tuple[PyTree, PyTree]:
    updates, state = optimizer.update(jax.tree.map(jnp.negative, gradient), state, position)
    return optax.apply_updates(position, updates), state
