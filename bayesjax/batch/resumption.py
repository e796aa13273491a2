"""Which results in a checkpoint belong to this run, and which data sets must run again.

A fingerprint of the traced functions changes with any edit and with an upgrade of JAX, and does not cover a
Python callback or a user's method. Each result therefore has the densities at points from its own posterior,
which must not change. If they agree but the fingerprint does not, a few data sets are estimated again too.
"""

import dataclasses
import functools
import hashlib
import itertools
import os
import re
import sys
import uuid
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from bayesjax.batch.blocks import BatchRunner
from bayesjax.batch.checkpoint import CheckpointDirectory, Chunk, Identity
from bayesjax.batch.data_sets import Layout
from bayesjax.batch.records import TEST_POINT_COUNT, Record, split_rows
from bayesjax.batch.stages import has_only_density_methods
from bayesjax.core.model import Model
from bayesjax.core.status import Status, is_reliable
from bayesjax.engine.method import Method, Plan
from bayesjax.numerics.chunking import chunk_size
from bayesjax.numerics.devices import gather_from_hosts
from bayesjax.numerics.jaxpr_digest import iterate_nested_jaxprs

# No budget changes these.
_FINAL_STATUSES = (
    Status.OK,
    Status.NAN_DENSITY,
    Status.NO_FINITE_START,
    Status.ROUNDING,
    Status.INVALID_INPUT,
)
_MAX_Z_SCORE = 6
_MAX_CONSTRAINED_COORDINATE = 4


class StoredResults(NamedTuple):
    """For each data set, its `Record` fields and its budget: infinite if final, -1 if absent."""

    rows: np.ndarray
    max_evaluations: np.ndarray

    @staticmethod
    def merge_chunks(count: int, chunks: list[Chunk]) -> StoredResults:
        """Return the result with the largest budget for each of `count` data sets."""
        rows, budgets = np.zeros((count, len(Record._fields))), np.full(count, -1.0)
        for chunk in chunks:
            is_final = np.isin(split_rows(chunk.rows).status, _FINAL_STATUSES)
            chunk_budgets = np.where(is_final, np.inf, chunk.max_evaluations)
            is_better = chunk_budgets > budgets[chunk.indices]
            rows[chunk.indices[is_better]] = chunk.rows[is_better]
            budgets[chunk.indices[is_better]] = chunk_budgets[is_better]
        return StoredResults(rows, budgets)


class Checkpoint:
    """Saves and restores the results of `batch`, one call of `evidence_batch`, in the directory `path`."""

    def __init__(self, path: str | os.PathLike[str], batch: BatchRunner) -> None:
        self.directory, self.batch, self.data_sets = CheckpointDirectory(path), batch, batch.data_sets
        model, plan, tol = batch.data_sets.pilot, batch.plan, float(batch.pilot.criteria.tol)
        parameters = [f"{name}{support.shape}" for name, support in model.params.items()]
        parameters += [f"improper:{name}" for name in model.improper]
        key_words = tuple(np.asarray(jax.random.key_data(batch.key)).tolist())
        self.identity = Identity(
            key_words, tol, self.data_sets.compute_digest(), " ".join(parameters), _compute_plan_digest(plan)
        )
        is_opaque = _has_callback(model) or (plan is not None and not has_only_density_methods(plan))
        self.fingerprint = _make_run_id(batch.mesh) if is_opaque else model.compute_fingerprint()

    def save(self, indices: np.ndarray, rows: np.ndarray, points: np.ndarray) -> None:
        """Write the results of these data sets, and their densities at `points`."""
        # The points of a failure may be anywhere, or not be numbers.
        is_usable = np.asarray(is_reliable(split_rows(rows).status))[:, None, None] & np.isfinite(points)
        points = np.where(is_usable, points, _make_fixed_points(TEST_POINT_COUNT, points.shape[2], 0.1, 3))
        budgets, densities = self.batch.max_evaluations[indices], self._compute_densities(indices, points)
        names = self.batch.method_names
        self.directory.write_chunk(
            Chunk(self.identity, self.fingerprint, indices, rows, names, budgets, points, densities)
        )

    def restore(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of all data sets, and whether each is finished, from the first host's directory."""
        by_fingerprint, count, mesh = self._read_matching_runs(), self.data_sets.count, self.batch.mesh
        # This model's own results come first, and those of format 1 last.
        runs = [by_fingerprint.pop(self.fingerprint, [])]
        runs += [by_fingerprint[fingerprint] for fingerprint in sorted(by_fingerprint, reverse=True)]
        rows, is_finished = np.zeros((count, len(Record._fields))), np.zeros(count, bool)
        for run_index in range(gather_from_hosts(np.array(len(runs)), mesh)[0]):
            stored = StoredResults.merge_chunks(count, runs[run_index] if run_index < len(runs) else [])
            stored = StoredResults(*(gather_from_hosts(array, mesh)[0] for array in stored))
            is_usable = stored.max_evaluations >= self.batch.max_evaluations
            is_new = is_usable & ~is_finished
            if is_new.any() and (run_index == 0 or self._is_reproduced(stored.rows, is_usable)):
                rows[is_new], is_finished[is_new] = stored.rows[is_new], True
        return rows, is_finished

    def _read_matching_runs(self) -> dict[str, list[Chunk]]:
        """Return, by fingerprint, the chunks of each earlier run that has no chunk in conflict with this."""
        chunks: dict[tuple[Identity, str], list[Chunk]] = {}
        differences: dict[tuple[Identity, str], str] = {}
        for chunk in self.directory.read_chunks():
            if (run := (chunk.identity, chunk.fingerprint)) in differences:
                continue
            if difference := self._find_difference(chunk):
                differences[run] = difference
                chunks.pop(run, None)
            else:
                chunks.setdefault(run, []).append(self._keep_results(chunk))
        # Two different calls that start together share the directory, and each can still resume.
        if differences and not chunks:
            raise ValueError(
                f"checkpoint {self.directory.path} was made with another {next(iter(differences.values()))}. "
                "Repeat the call that made it, or name a new directory."
            )
        return {fingerprint: run_chunks for (_, fingerprint), run_chunks in chunks.items()}

    def _keep_results(self, chunk: Chunk) -> Chunk:
        """Drop the test points of `chunk`, and make its method indices those of this run."""
        names, methods = self.batch.method_names, split_rows(chunk.rows).method
        methods[:] = np.array([names.index(name) for name in chunk.method_names])[methods.astype(int)]
        return chunk._replace(method_names=names, points=None, densities=np.empty(0))

    def _find_difference(self, chunk: Chunk) -> str | None:
        """Return the first argument in which this run differs from the one that wrote `chunk`."""
        for name, value, stored in zip(
            ("key", "tol", "data", "model", "plan"), self.identity, chunk.identity, strict=True
        ):
            if value != stored:
                return name
        if not set(chunk.method_names) <= set(self.batch.method_names):
            return "model"
        if chunk.points is None:
            densities, is_comparable = self._format_1_densities
        else:
            densities, is_comparable = self._compute_densities(chunk.indices, chunk.points), np.array(True)
        if densities.shape != chunk.densities.shape:
            return "model"
        eps = max(np.finfo(array.dtype).eps for array in (densities, chunk.densities))
        is_close = np.isclose(densities, chunk.densities, rtol=4096 * eps, atol=10 * np.sqrt(eps))
        is_undefined = ~np.isfinite(densities) & ~np.isfinite(chunk.densities)
        return None if np.all(is_close | is_undefined | ~is_comparable) else "model"

    def _is_reproduced(self, rows: np.ndarray, mask: np.ndarray) -> bool:
        """Whether new estimates agree with `rows` on the extreme data sets in `mask`."""
        stored = split_rows(rows)
        if not len(indices := np.flatnonzero(mask & is_reliable(stored.status))):
            return True
        ranked = indices[np.argsort(stored.raw_log_z[indices])]
        sample = np.unique([*ranked[[0, len(ranked) // 2, -1]], *self.data_sets.find_extremes(indices)])
        new = split_rows(self.batch.run(sample).row)
        limit = _MAX_Z_SCORE * np.hypot(new.stderr, stored.stderr[sample])
        return bool(
            np.all(is_reliable(new.status) & (np.abs(new.raw_log_z - stored.raw_log_z[sample]) <= limit))
        )

    def _compute_densities(self, indices: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return shape ``(len(indices), 2, point count)``, in blocks of one size for each group."""
        densities = np.empty((len(indices), 2, points.shape[1]), jnp.result_type(float))
        for group, offsets in self.data_sets.split_by_group(indices):
            example = self.data_sets.build_example(group)
            width = chunk_size(
                points.shape[1] * example.cost + sum(map(np.size, jax.tree.leaves(example.data)))
            )
            for start in range(0, len(offsets), width):
                block = offsets[start : start + width]
                padded = np.pad(block, (0, width - len(block)), mode="edge")
                arrays = self.data_sets.read_block(group, indices[padded])
                values = np.asarray(_evaluate_block(group.layout, arrays, points[padded]))
                densities[block] = values[: len(block)]
        return densities

    @functools.cached_property
    def _format_1_densities(self) -> tuple[np.ndarray, np.ndarray]:
        """At 32 fixed points, on the first complete data set of 16 in each quarter of the batch.

        Also returns which points to compare: near a bound, the density depends on the release's rounding.
        """
        supports = self.data_sets.pilot.params.values()
        is_real = np.concatenate([np.full(support.size, support.is_real) for support in supports])
        points = _make_fixed_points(32, len(is_real), 1e-3, 100)
        densities = []
        for indices in np.linspace(0, self.data_sets.count - 1, 64).astype(int).reshape(4, -1):
            models = (model for index in indices if (model := self.data_sets.load_model(index)) is not None)
            densities += [_evaluate_model(model, points) for model in itertools.islice(models, 1)]
        return np.array(densities), np.all(is_real | (np.abs(points) < _MAX_CONSTRAINED_COORDINATE), 1)


def _compute_plan_digest(plan: Plan | None) -> str:
    """Return a digest of the methods of `plan`, their attributes and its structure, equal in any process."""
    if plan is None:
        return ""
    methods = [(method.name, type(method).__name__, _get_settings(method)) for method in plan]
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        text = repr((methods, [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(plan)]))
    return hashlib.sha256(re.sub(r" at 0x\w+", "", text).encode()).hexdigest()


def _get_settings(method: Method) -> list[tuple[str, object]]:
    if not dataclasses.is_dataclass(method):
        return sorted(vars(method).items())
    return [
        (field.name, getattr(method, field.name)) for field in dataclasses.fields(method) if field.compare
    ]


def _make_run_id(mesh: Mesh) -> str:
    """Return a fingerprint that matches no other call, and is the same on every host."""
    return gather_from_hosts(np.frombuffer(uuid.uuid4().bytes, np.uint32), mesh)[0].tobytes().hex()


def _has_callback(model: Model) -> bool:
    """Whether the density calls a Python function, which its fingerprint does not cover."""
    jaxpr = jax.make_jaxpr(type(model).log_density)(model, np.zeros(model.dim)).jaxpr
    equations = (equation for body in (jaxpr, *iterate_nested_jaxprs(jaxpr)) for equation in body.eqns)
    return any(equation.primitive.name in ("pure_callback", "io_callback") for equation in equations)


def _make_fixed_points(count: int, dim: int, min_scale: float, max_scale: float) -> np.ndarray:
    directions = np.sin(np.outer(np.arange(1, count + 1), np.arange(dim) + 2**0.5))
    return directions * np.geomspace(min_scale, max_scale, count)[:, None]


@jax.jit
def _evaluate_model(model: Model, points: Array) -> Array:
    return jnp.stack([jax.vmap(model.free_log_prior)(points), model.log_densities(points)])


@jax.jit
def _evaluate_block(layout: Layout, arrays: list[Array], points: Array) -> Array:
    return jax.vmap(lambda x, points: _evaluate_model(layout.build_traced_model(x)[0], points))(
        arrays, points
    )
