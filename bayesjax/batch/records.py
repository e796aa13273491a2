"""What a batch keeps of each data set's result."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bayesjax.core.status import Status
from bayesjax.engine.method import Method
from bayesjax.numerics.types import Integer, NumericArray, Real

TEST_POINT_COUNT = 8
# A checkpoint of the first release may hold any of these, whichever methods apply to the model now.
_FORMAT_1_METHOD_NAMES = (
    "none",
    "importance_sampling",
    "hierarchical",
    "nested_laplace",
    "annealed",
    "smc",
    "smc_bridge",
)


class Record[Value](NamedTuple):
    """The result of one data set, or of many as columns. `method` is an index into `list_method_names`."""

    raw_log_z: Value
    stderr: Value
    status: Value
    method: Value
    efficiency: Value
    pareto_k: Value
    evaluations: Value


INVALID_RECORD: Record[Real] = Record(np.nan, np.nan, int(Status.INVALID_INPUT), 0, 0, np.nan, 0)


class Action(enum.IntEnum):
    """What happens to a data set after a stage."""

    KEEP = 0
    RUN_NEXT_STAGE = 1
    RUN_UNBATCHED = 2


class StageResult[Values: NumericArray](NamedTuple):
    """A stage's result for one data set or, with a leading axis, for many.

    Attributes:
        row: The fields of `Record`, as floats.
        points: `TEST_POINT_COUNT` points near the posterior, by which a checkpoint recognises the model.
        action: An `Action`.
    """

    row: Values
    points: Values
    action: Values


type HostResults = StageResult[np.ndarray]


def make_invalid_results(dim: int, *shape: int) -> HostResults:
    """Return results for data sets that cannot be estimated, in writable arrays."""
    rows = np.tile(np.array(INVALID_RECORD, float), (*shape, 1))
    return StageResult(rows, np.zeros((*shape, TEST_POINT_COUNT, dim)), np.full(shape, int(Action.KEEP)))


def assign_results(results: HostResults, index: Integer, values: Iterable[NumericArray]) -> None:
    """Overwrite each field of `results` at `index`."""
    for array, value in zip(results, values, strict=True):
        array[index] = value


def split_rows(rows: np.ndarray) -> Record[np.ndarray]:
    """Return a view of each column of `rows`."""
    return Record(*rows.T)


def list_method_names(methods: Iterable[Method]) -> tuple[str, ...]:
    """Return the names that the records of a run of `methods` can refer to."""
    names = (kind.method for method in methods for kind in method.attempt_kinds)
    return tuple(dict.fromkeys((*_FORMAT_1_METHOD_NAMES, *names)))
