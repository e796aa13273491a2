"""`evidence_batch`: one model over many data sets."""

import dataclasses
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.batch.blocks import BatchRunner
from bayesjax.batch.data_sets import DataSets, Layout
from bayesjax.batch.priors import BatchPriors
from bayesjax.batch.records import INVALID_RECORD, Record, split_rows
from bayesjax.batch.resumption import Checkpoint
from bayesjax.batch.stages import has_only_density_methods
from bayesjax.core.boundary import entry_point, retraces_model
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_count, check_positive
from bayesjax.core.model import Model
from bayesjax.core.prior_mass import needs_normalization
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine import progress as progress_bar
from bayesjax.engine.adaptive_sampling import choose_iteration_size
from bayesjax.engine.method import Plan
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.devices import make_mesh
from bayesjax.planning.evidence import evidence
from bayesjax.planning.plans import check_plan


@entry_point
@retraces_model
def evidence_batch(
    key: Array,
    model: Model,
    data: object,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    tol: float = 0.01,
    plan: Plan | None = None,
    max_evaluations: float | None = None,
    memory: float | None = None,
    chunk_size: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
) -> Evidence:
    """``log Z_i = log integral of p(data_i | theta) p(theta) d theta``, for every data set i.

    Without a plan, a pilot runs on the model's own data, which should be typical. All data sets then take the
    cheapest method that suited it, and only those for which it fails fall back to the others. A data set with
    a missing value, an index out of range or a prior whose mass is not 1 gets the status INVALID_INPUT. Each
    result depends on the key and its index, and on no other data set.

    Args:
        key: A PRNG key.
        model: The model.
        data: Like `model.data`, with a leading axis on each array that varies; memory-mapped arrays are read
            a chunk at a time. Data sets of different lengths go in lists. An array of the model's own shape
            is shared by all, as is the model's own where `data` has None or lacks the name. Frames and series
            are aligned by label.
        checkpoint: A directory in which to keep finished chunks. The same call continues from them, and a
            larger `max_evaluations` reruns the data sets that did not reach `tol`.
        tol: The standard error to reach.
        plan: From `build_plan`. Data set i runs what ``evidence(jax.random.fold_in(key, i), ..., plan=plan)``
            runs, and nothing else is compiled. One that needs another method gets a failure status.
        max_evaluations: The budget of each data set; see `evidence`.
        memory: Bytes of working memory on each device. By default, a quarter of an accelerator's.
        chunk_size: The number of data sets between checkpoints.
        devices: By default all, on every host; each host must then make the same call.
        progress: Whether a long run shows a progress bar in a terminal or notebook.

    Returns:
        An `Evidence` whose fields are arrays, with no draws.

    Reference: Llorente, Martino, Delgado and Lopez-Santiago (2023), SIAM Review 65.

    Examples:
        >>> from jax.scipy.stats import norm
        >>> prior, likelihood = lambda p, y: norm.logpdf(p["x"]), lambda p, y: norm.logpdf(y, p["x"])
        >>> model = bj.Model({"x": bj.real()}, prior, likelihood, data=0.0)
        >>> bj.evidence_batch(jax.random.key(0), model, [0.0, 1.0, 2.0]).log_z.round(1)
        array([-1.3, -1.5, -2.3])
    """
    if not isinstance(model, Model):
        raise ValueError(f"model must be a bayesjax Model; got {type(model).__name__}")
    plan = None if plan is None else check_plan(plan, model)
    data_sets = DataSets(model, data, allows_padding=plan is None or has_only_density_methods(plan))
    if is_tracing():
        if checkpoint is not None or devices is not None or data_sets.ragged_names:
            raise ValueError(
                "checkpoint, devices and data sets of different shapes apply outside jit and grad"
            )
        columns = list(data_sets.columns.values())
        results = _run_traced(key, data_sets.layout, columns, plan, tol, max_evaluations)
        return dataclasses.replace(results, observations=data_sets.summarize_observations())
    memory = None if memory is None else check_positive(memory, "memory")
    chunk_size = None if chunk_size is None else check_count(chunk_size, "chunk_size")
    mesh = make_mesh(jax.devices() if devices is None else devices)
    batch = BatchRunner(key, data_sets, plan, tol, max_evaluations, mesh, memory)
    priors = BatchPriors(data_sets)
    is_invalid = priors.find_invalid(key)

    rows, is_finished = np.empty((data_sets.count, len(Record._fields))), np.zeros(data_sets.count, bool)
    store = None if checkpoint is None else Checkpoint(checkpoint, batch)
    if store:
        rows, is_finished = store.restore()
    rows[is_invalid] = INVALID_RECORD
    if len(pending := np.flatnonzero(~is_finished & ~is_invalid)):
        # Chunks end at the same indices as in an uninterrupted run.
        chunk_indices = pending // (chunk_size or batch.default_chunk_size)
        with progress_bar.show_progress(progress, "data sets", len(pending)):
            for indices in np.split(pending, np.flatnonzero(np.diff(chunk_indices)) + 1):
                chunk = batch.run(indices)
                rows[indices] = chunk.row
                if store:
                    store.save(indices, chunk.row, chunk.points)

    record = split_rows(rows.copy(order="F"))
    results = Evidence(
        record.raw_log_z,
        record.stderr,
        record.status.astype("int32"),
        batch.method_names,
        record.method.astype("int32"),
        model.improper,
        {name: getattr(record, name) for name in ("efficiency", "pareto_k", "evaluations")},
        observations=data_sets.summarize_observations(),
        improper_sizes=model.improper_sizes,
    )
    return priors.normalize(key, results, tol) if needs_normalization(model) else results


@jax.jit
def _run_traced(
    key: Array,
    layout: Layout,
    columns: list[Array],
    plan: Plan | None,
    tol: float,
    max_evaluations: float | None,
) -> Evidence:
    def run_element(element: tuple[Array, list[Array]]) -> Evidence:
        index, arrays = element
        model, has_missing = layout.build_traced_model(arrays)
        result = evidence(
            jax.random.fold_in(key, index), model, tol=tol, plan=plan, max_evaluations=max_evaluations
        )
        status = get_first_failure((has_missing, Status.INVALID_INPUT), (True, result.status))
        return dataclasses.replace(result, status=status, draws=None, attempts=(), observations=None)

    example = layout.build_traced_model([column[0] for column in columns])[0]
    elements = (jnp.arange(len(columns[0])), columns)
    return chunked_map(run_element, elements, choose_iteration_size(example) * example.footprint)
