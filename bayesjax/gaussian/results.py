"""Arithmetic on estimates of integrals, and their conversion to `Evidence`."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.core.evidence import Evidence
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.numerics.control import copy_to_host, is_concrete
from bayesjax.numerics.types import Integer, Real

# A larger bias in the log weights is a failure, and not a term of `stderr`.
MAX_BIAS = 0.1


class IntegrationMethod(enum.IntEnum):
    """The values of `Evidence.method`, as codes that compiled code can select."""

    CLOSED_FORM = 0
    QUADRATURE = 1
    TWISTED = 2
    TILTING = 3
    UNION = 4
    IMPORTANCE_SAMPLING = 5


_METHOD_NAMES = tuple(method.name.lower() for method in IntegrationMethod)


class SelectedResult(NamedTuple):
    """An estimate, and the `IntegrationMethod` code of the method that was selected for it."""

    result: MethodResult
    method: Integer

    def to_evidence(self) -> Evidence:
        """Return the public result type."""
        result = copy_to_host(self.result)
        diagnostics = {
            "ess": result.relative_ess * result.draw_count,
            "pareto_k": result.pareto_k,
            "num_draws": np.asarray(result.draw_count, int)
            if is_concrete(result.draw_count)
            else jnp.asarray(result.draw_count, int),
        }
        name = _METHOD_NAMES[int(self.method)] if is_concrete(self.method) else ""
        evidence = Evidence.of(result.log_z, result.stderr, result.status, name, diagnostics=diagnostics)
        if name:
            return evidence
        return dataclasses.replace(evidence, methods=_METHOD_NAMES, method_index=self.method)


def build_deterministic_result(log_z: Real, error: Real = 0.0) -> MethodResult:
    """Return the record of a value that took no draws."""
    return cast_dtypes(MethodResult(log_z, error, relative_ess=0.0, pareto_k=0.0))


def add_bias(result: MethodResult, bias: Real, status: Status) -> MethodResult:
    """Add to `stderr` an error that more draws would not reduce. Above `MAX_BIAS`, fail with `status`."""
    bias = jax.lax.stop_gradient(bias)
    code = get_first_failure((bias > MAX_BIAS, status), (True, result.status))
    return result._replace(stderr=jnp.hypot(result.stderr, bias), status=code)


def add_rounding_error(result: MethodResult, rounding: Real) -> MethodResult:
    """Add the error from rounding a covariance. `rounding` is NaN if that was not positive definite."""
    result = add_bias(result, rounding, Status.ROUNDING)
    status = get_first_failure((jnp.isnan(rounding), Status.INVALID_INPUT), (True, result.status))
    return result._replace(status=status)


def add_log_factor(result: MethodResult, log_factor: Real) -> MethodResult:
    """Multiply an integral by a known factor."""
    return result._replace(log_z=result.log_z + log_factor)


@jax.jit
def divide_results(numerator: MethodResult, denominator: MethodResult) -> MethodResult:
    """Return the ratio of two independent estimates."""
    return numerator._replace(
        log_z=numerator.log_z - denominator.log_z,
        stderr=jnp.hypot(numerator.stderr, denominator.stderr),
        status=jnp.maximum(numerator.status, denominator.status),
    )
