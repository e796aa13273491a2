"""The result of every estimator."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.core.display import Displayed, Table, collect_advice, format_estimate
from bayesjax.core.draws import Draws
from bayesjax.core.extras import build_data_tree, import_optional
from bayesjax.core.observations import Observations
from bayesjax.core.status import Status, get_first_failure, is_reliable
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real

type ResultField = Any
"""A scalar for one result, an array for a batch, and a tracer in a trace."""
type ExportedTable = Any
"""An object of pandas or xarray, which are optional."""

MAX_ROUNDING = 0.1


class RequiredCheck(enum.IntEnum):
    """Which further method an estimate with the status OK asks for, before it ends a run."""

    NONE = 0
    STRUCTURED_METHOD = 1
    """One that uses the model's structure, if any applies."""
    ANY_METHOD = 2


@frozen
class Attempt:
    """One estimate that `evidence` considered. Its status says why the next method was needed.

    Attributes:
        method: The name of the estimator.
        tried: Whether it ran.
        raw_log_z: The estimate, whether or not it passed its checks.
        stderr: Its standard error.
        status: A `Status` code.
        required_check: A `RequiredCheck` code.
        is_lower_bound: Whether it estimates Z without bias, and so is rarely far too high.
        depends_on_previous: Whether it was fitted to the output of the preceding attempt.
    """

    method: str = static()
    tried: Boolean
    raw_log_z: Real
    stderr: Real
    status: Integer
    required_check: Integer = int(RequiredCheck.NONE)
    is_lower_bound: bool = static(default=True)
    depends_on_previous: bool = static(default=False)


class LogRatios(NamedTuple):
    """``log p(y, theta) - log q(theta)`` at draws from the proposal q and from the posterior, or None."""

    proposal: NumericArray | None
    posterior: NumericArray | None


@frozen
class Evidence(Displayed):
    """An estimate of ``log Z``, the log of the integral of likelihood times prior.

    Attributes:
        raw_log_z: The estimate, whether or not it can be trusted.
        stderr: Its standard error, rounding included.
        status: A `Status`; an array of its codes in a trace or a batch.
        methods: The names that `method_index` chooses from.
        method_index: Which of `methods` gave the estimate.
        improper: The parameters whose prior is improper, so that Z is known only up to a constant.
        diagnostics: The method's own diagnostics, by name.
        draws: Posterior draws, where the method gives them.
        attempts: What `evidence` tried, in order.
        log_ratios: Outside a trace, the last iteration's weights, for `bj.plot`.
        observations: A summary of the observed values, with which `compare` rejects results on other data.
        improper_sizes: The number of free coordinates of each parameter in `improper`.

    Examples:
        >>> result = bj.Evidence.of(-12.5, 0.01, bj.Status.HEAVY_TAILS, "my_method")
        >>> float(result.log_z), float(result.raw_log_z), bool(result.reliable)
        (nan, -12.5, False)
    """

    raw_log_z: ResultField
    stderr: ResultField
    status: ResultField
    methods: tuple[str, ...] = static()
    method_index: ResultField = 0
    improper: tuple[str, ...] = static(default=())
    diagnostics: dict[str, ResultField] = dataclasses.field(default_factory=dict)
    draws: Draws | None = None
    attempts: tuple[Attempt, ...] = ()
    log_ratios: LogRatios | None = None
    observations: Observations | None = None
    improper_sizes: tuple[int, ...] = static(default=())

    @staticmethod
    def of(
        log_z: ResultField, stderr: ResultField, status: ResultField, method: str, **fields: ResultField
    ) -> Evidence:
        """Build a result, with rounding counted in its error, and a failure status for NaN."""
        xp = get_array_module()
        log_z = xp.asarray(log_z) * 1.0
        rounding = compute_rounding_error(log_z)
        status = get_first_failure(
            (rounding > MAX_ROUNDING, Status.ROUNDING),
            (~is_reliable(xp.asarray(status)), status),
            (~(log_z < np.inf) | xp.isnan(stderr), Status.NAN_DENSITY),
            (True, status),
        )
        return Evidence(log_z, xp.hypot(stderr, rounding), status, (method,), **fields)

    @property
    def reliable(self) -> ResultField:
        """Whether the estimate passed its checks."""
        return is_reliable(self.status)

    @property
    def log_z(self) -> ResultField:
        """The estimate, or NaN where it is not reliable. Its gradient is NaN there too."""
        xp = jnp if isinstance(self.raw_log_z, jax.Array) else np
        return self.raw_log_z * xp.where(self.reliable, 1, np.nan).astype(xp.result_type(self.raw_log_z))

    @property
    def method(self) -> ResultField:
        """The name of the method that gave the estimate; an array of names for a batch."""
        if len(self.methods) == 1:
            return self.methods[0]
        if isinstance(self.method_index, jax.core.Tracer):
            return "auto"
        names = np.array(self.methods)[np.asarray(self.method_index)]
        return names if names.ndim else str(names)

    def __getitem__(self, index: ResultField) -> Evidence:
        """Some or one of a batch's results."""
        if not np.ndim(self.raw_log_z):
            raise TypeError("this Evidence is one result, not a batch")
        selected = jax.tree.map(
            lambda leaf: leaf[index] if np.ndim(leaf) else leaf, dataclasses.replace(self, observations=None)
        )
        observations = self.observations
        if observations is not None and np.ndim(observations.count):
            observations = jax.tree.map(lambda leaf: leaf[index], observations)
        return dataclasses.replace(selected, observations=observations)

    def to_frame(self) -> ExportedTable:
        """A pandas frame, with one row for each result."""
        return import_optional("pandas").DataFrame(
            {name: np.ravel(value) for name, value in self._columns().items()}
        )

    def to_arviz(self) -> ExportedTable:
        """An ArviZ object with an "evidence" group and, if there are reliable draws, a "posterior"."""
        xarray, axes = (
            import_optional("xarray"),
            [f"dataset_{n}" if n else "dataset" for n in range(np.ndim(self.status))],
        )
        single = self.draws is not None and not axes and self.reliable
        groups = {"posterior": self.draws.to_dataset()} if self.draws and single else {}
        columns = {name: (axes, value) for name, value in self._columns().items()}
        return build_data_tree(groups | {"evidence": xarray.Dataset(columns)})

    def _columns(self) -> dict[str, np.ndarray]:
        columns = {name: getattr(self, name) for name in ("log_z", "stderr", "reliable")}
        columns["status"] = np.array([status.name for status in Status])[np.asarray(self.status)]
        columns |= {"method": self.method, "raw_log_z": self.raw_log_z}
        columns |= {name: x for name, x in self.diagnostics.items() if np.shape(x) == np.shape(self.status)}
        return dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))

    def _table(self) -> Table:
        if np.ndim(self.raw_log_z):
            columns = self._columns()
            labels = np.char.add(np.char.add(columns["method"], " "), columns["status"])
            rows = [
                (*name.split(" "), count)
                for name, count in zip(*np.unique(labels, return_counts=True), strict=True)
            ]
            title = f"Evidence({np.size(self.raw_log_z)} estimates, {int(np.sum(self.reliable))} reliable)"
            return Table(title, ["method", "status", "count"], rows, collect_advice(self.status))
        tried = [(a.method, a.raw_log_z, a.stderr, a.status) for a in self.attempts if a.tried]
        rows = [
            (method, "" if np.isnan(value) else format_estimate(value, stderr), Status(int(status)).name)
            for method, value, stderr, status in tried
            or [(self.method, self.raw_log_z, self.stderr, self.status)]
        ]
        title = f"log Z = {format_estimate(self.log_z, self.stderr)} by {self.method}"
        return Table(title, ["tried", "estimate", "status"], rows, collect_advice(self.status))

    def __repr__(self) -> str:
        if not self._has_values() or np.ndim(self.raw_log_z):
            return super().__repr__()
        table, raw = self._table(), "" if self.reliable else f"; raw_log_z = {float(self.raw_log_z):.4f}"
        return "\n".join([f"Evidence({table.title}{raw})", *table.notes])


def compute_rounding_error(log_z: ResultField) -> ResultField:
    """Twice the spacing of floats at this value."""
    xp = get_array_module()
    size = xp.abs(jax.lax.stop_gradient(log_z) if xp is jnp else log_z)
    return xp.where(xp.isfinite(size), 2 * xp.finfo(size.dtype).eps * size, 0)
