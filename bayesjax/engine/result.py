"""The record of one estimate."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesjax.core.evidence import LogRatios, RequiredCheck
from bayesjax.core.status import Status, get_first_failure
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real
from bayesjax.numerics.weights import resample_low_discrepancy

_NO_POINTS = np.zeros((0, 0))


class MethodResult(NamedTuple):
    """An estimate of a log integral. A `Method` must give `log_z` and `stderr`; the rest is optional.

    Attributes:
        log_z: The estimate.
        stderr: Its standard error.
        status: A `Status` code.
        relative_ess: The effective sample size of the weights over their number.
        pareto_k: The shape of the weights' tail.
        evaluations: Calls of the user's likelihood.
        points: Unconstrained points of shape ``(point, dim)``. Posterior draws and the gradient of `log_z`
            come from them; without any there are no draws, and the gradient is NaN.
        log_weights: One for each point, up to a constant.
        log_ratios: The weights for `bj.plot`, outside a trace only.
        draw_count: The number of weights behind the estimate.
        required_check: A `RequiredCheck` code.
        draw_ess: If the leading points are unweighted posterior draws, their effective sample size.
        is_exact: Whether those draws are independent and exactly from the posterior.

    Examples:
        >>> bj.MethodResult(-12.5, 0.01).status == bj.Status.OK
        np.True_
    """

    log_z: Real
    stderr: Real
    status: Integer = np.int32(Status.OK)
    relative_ess: Real = np.nan
    pareto_k: Real = np.nan
    evaluations: Real = 0.0
    points: NumericArray = _NO_POINTS
    log_weights: NumericArray = _NO_POINTS.ravel()
    log_ratios: LogRatios | None = None
    draw_count: Real = 0.0
    required_check: Integer = np.int32(RequiredCheck.NONE)
    draw_ess: Real = np.nan
    is_exact: Boolean = np.False_

    @staticmethod
    def make_placeholder(point_count: int, dim: int, status: Integer = Status.NOT_APPLICABLE) -> MethodResult:
        # No estimate, in the shapes and dtypes that a traced loop needs.
        real = jnp.result_type(float)
        points, log_weights = np.zeros((point_count, dim), real), np.zeros(point_count, real)
        return cast_dtypes(MethodResult(np.nan, np.nan, status, 0.0, points=points, log_weights=log_weights))

    @property
    def is_ok(self) -> Boolean:
        return get_array_module().equal(self.status, int(Status.OK))

    def fail_if(self, condition: Boolean | bool, status: Integer) -> MethodResult:
        """Return the result with `status` where `condition` holds, unless it has already failed."""
        return self._replace(status=get_first_failure((~self.is_ok, self.status), (condition, status)))

    def add_evaluations(self, count: Real) -> MethodResult:
        return self._replace(evaluations=self.evaluations + count)


def cast_dtypes(result: MethodResult) -> MethodResult:
    """Return `result` with arrays of fixed dtypes, whatever Python or NumPy values it holds."""
    dtypes = {"status": np.int32, "required_check": np.int32, "is_exact": np.bool_}
    real = jnp.result_type(float)

    def cast(name: str, value: Real) -> NumericArray:
        return (jnp if isinstance(value, jnp.ndarray) else np).asarray(value, dtypes.get(name, real))

    fields = result._asdict().items()
    return MethodResult._make(value if name == "log_ratios" else cast(name, value) for name, value in fields)


def resize_points(result: MethodResult, point_count: int, dim: int) -> MethodResult:
    """Return `result` with `point_count` points, by resampling or by padding with zero weights."""
    xp, points, log_weights = get_array_module(), result.points, result.log_weights
    if not len(points):
        points, log_weights = xp.full((point_count, dim), np.nan), xp.zeros(point_count)
    elif (padding := point_count - len(points)) > 0:
        points = xp.pad(points, ((0, padding), (0, 0)), mode="edge")
        log_weights = xp.pad(log_weights, (0, padding), constant_values=-np.inf)
    elif padding < 0:
        indices = resample_low_discrepancy(log_weights, point_count)[0]
        indices = xp.where(xp.isnan(result.draw_ess), indices, np.arange(point_count))
        points, log_weights = xp.asarray(points)[indices], xp.zeros(point_count)
    return cast_dtypes(result._replace(points=points, log_weights=log_weights, log_ratios=None))
