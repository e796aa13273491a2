"""The runners that take data sets through the stages, a block at a time, on every device of a mesh."""

import contextlib
import functools
import zlib
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bayesjax.batch.data_sets import DataSets, Group, Layout, has_missing_value
from bayesjax.batch.records import (
    Action,
    HostResults,
    StageResult,
    assign_results,
    list_method_names,
    make_invalid_results,
    split_rows,
)
from bayesjax.batch.stages import Schedule, Stage, choose_stages, run_data_set, schedule_plan
from bayesjax.core.index_checks import has_index_out_of_range
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import check_model
from bayesjax.core.status import Status
from bayesjax.engine import progress
from bayesjax.engine.method import Plan
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import StoppingCriteria, make_criteria
from bayesjax.estimators.searches import ModeSearch
from bayesjax.numerics import devices
from bayesjax.numerics.chunking import chunk_size
from bayesjax.numerics.control import select_tree
from bayesjax.numerics.types import NumericArray, Real
from bayesjax.planning.method_selection import select_methods

_CPU_MEMORY_BYTES = 2**27
# Arrays of the largest size that are live at once while a density and its gradient are evaluated.
_LIVE_ARRAY_COUNT = 4
# For each stage. An accelerator is saturated at these widths, and few data sets reach the second stage.
_MAX_WIDTHS = (4096, 256)
# A vectorised loop runs until its slowest data set ends, and a CPU gains little from the width.
_MAX_LOOPING_CPU_WIDTH = 4
# A chunk is what a checkpoint saves at once: about a second of work, in few enough blocks to keep in memory.
_CPU_BLOCKS_PER_CHUNK, _ACCELERATOR_BLOCKS_PER_CHUNK = 64, 8
_UNBATCHED_CHUNK_SIZE = 16

_fold_in = jax.jit(jax.random.fold_in)


class _Block(NamedTuple):
    """The inputs of some data sets, each with a leading axis."""

    indices: NumericArray
    earlier_evaluations: NumericArray
    arrays: list[NumericArray]


class BatchRunner:
    """Computes the results of any of the data sets. The stages are chosen when they are first needed.

    Attributes:
        max_evaluations: The budget of each data set.
        method_names: What `Record.method` indexes.
    """

    def __init__(
        self,
        key: Array,
        data_sets: DataSets,
        plan: Plan | None,
        tol: float,
        max_evaluations: float | None,
        mesh: Mesh,
        memory: float | None,
    ) -> None:
        self.key, self.data_sets, self.plan, self.mesh, self.memory = key, data_sets, plan, mesh, memory
        model, structure = data_sets.pilot, None if plan is None else plan.structure
        prior_scan = check_model(key, model)
        self.pilot = PlanState.create(
            key, model, make_criteria(model, tol, max_evaluations), prior_scan, structure
        )
        self.method_names = list_method_names(plan or select_methods(self.pilot.structure))
        self.criteria = {
            group: make_criteria(data_sets.build_example(group), tol, max_evaluations)
            for group in data_sets.groups
        }
        self.max_evaluations = np.empty(data_sets.count)
        for group, criteria in self.criteria.items():
            self.max_evaluations[group.indices] = criteria.max_evaluations

    @property
    def default_chunk_size(self) -> int:
        """The number of data sets between checkpoints."""
        if not (widths := self._runners[self.data_sets.groups[0]].widths):
            return _UNBATCHED_CHUNK_SIZE
        return widths[0] * (_CPU_BLOCKS_PER_CHUNK if _is_cpu(self.mesh) else _ACCELERATOR_BLOCKS_PER_CHUNK)

    def run(self, indices: np.ndarray) -> HostResults:
        """Return the final results of the data sets at `indices`."""
        results = make_invalid_results(self.data_sets.pilot.dim, len(indices))
        for group, offsets in self.data_sets.split_by_group(indices):
            assign_results(results, offsets, self._runners[group].run(indices[offsets]))
        return results

    @functools.cached_property
    def _runners(self) -> dict[Group, GroupRunner]:
        schedule = self._choose_schedule() if self.plan is None else schedule_plan(self.plan, self.pilot)
        return {group: GroupRunner(self, group, schedule) for group in self.data_sets.groups}

    def _choose_schedule(self) -> Schedule:
        stages = choose_stages(self.pilot)
        # Pilots on different hardware can differ, and different programs would deadlock in a collective.
        description = repr([(stage.plan.methods, jax.tree.leaves(stage.plan)) for stage in stages])
        digests = devices.gather_from_hosts(np.array(zlib.crc32(description.encode()), np.uint32), self.mesh)
        unbatched_plan = Plan(select_methods(self.pilot.structure) or [ModeSearch()])
        return Schedule(stages if len(np.unique(digests)) == 1 else (), unbatched_plan)


class GroupRunner:
    """Runs a schedule on the data sets of one group."""

    def __init__(self, batch: BatchRunner, group: Group, schedule: Schedule) -> None:
        self.key, self.data_sets, self.mesh, self.group = batch.key, batch.data_sets, batch.mesh, group
        self.schedule, self.criteria, self.method_names = schedule, batch.criteria[group], batch.method_names
        model, stages = self.data_sets.build_example(group), schedule.stages
        self.dim = model.dim
        self.plans = jax.device_put([stage.plan for stage in stages], self._make_sharding())
        key_data = np.asarray(jax.random.key_data(self.key))
        self.constants = jax.device_put((key_data, group.layout), self._make_sharding())
        memory = batch.memory or _get_default_memory(self.mesh)
        self.widths = [
            self._choose_width(stage, model, memory, max_width)
            for stage, max_width in zip(stages, _MAX_WIDTHS, strict=False)
        ]
        self.uses_brief_pass = bool(stages) and stages[0].ends_early

    def run(self, indices: np.ndarray) -> HostResults:
        """Return the final results of the data sets at `indices`."""
        results, unbatched_plan = make_invalid_results(self.dim, len(indices)), self.schedule.unbatched_plan
        results.action[:] = Action.RUN_NEXT_STAGE
        record = split_rows(results.row)
        for stage_index in range(len(self.schedule.stages)):
            is_pending = is_unfinished = results.action == Action.RUN_NEXT_STAGE
            run_stage = functools.partial(
                self._run_stage, stage_index, indices, record.evaluations.copy(), results
            )
            # A block waits for its slowest data set, so all take one iteration first, which a budget of 0
            # gives. The rerun repeats that pass, and does not count it, so chunks do not affect a result.
            if stage_index == 0 and self.uses_brief_pass:
                run_stage(is_pending, 0.0)
                is_unfinished = np.isin(record.status, (Status.IMPRECISE, Status.HEAVY_TAILS))
                is_unfinished &= results.action != Action.RUN_UNBATCHED
                self.uses_brief_pass = bool(is_unfinished.mean() < 0.5)
            run_stage(is_unfinished, self.criteria.max_evaluations)
            if unbatched_plan is None:
                results.action[:] = Action.KEEP
            progress.report_progress(np.sum(is_pending & (results.action == Action.KEEP)))
        if unbatched_plan is not None and (is_pending := results.action != Action.KEEP).any():
            unbatched = self._run_unbatched(
                unbatched_plan, indices[is_pending], record.evaluations[is_pending]
            )
            assign_results(results, is_pending, unbatched)
        return results

    def _choose_width(self, stage: Stage, model: Model, memory: float, max_width: int) -> int:
        """Return the number of data sets in a block that takes at most `memory` bytes on each device."""
        if _is_cpu(self.mesh) and not stage.ends_early:
            max_width = _MAX_LOOPING_CPU_WIDTH
        element_count = min(stage.point_count, chunk_size(model.footprint)) * model.footprint
        element_count += (stage.point_count + 16 * model.dim) * model.dim
        data_size = sum(map(np.size, self.data_sets.read_block(self.group, self.group.indices[:1])))
        byte_count = 8 * (_LIVE_ARRAY_COUNT * element_count + data_size)
        return self.mesh.size * 2 ** int(np.log2(np.clip(memory / byte_count, 1, max_width)))

    def _run_stage(
        self,
        stage_index: int,
        indices: np.ndarray,
        earlier_evaluations: np.ndarray,
        results: HostResults,
        mask: np.ndarray,
        max_evaluations: Real,
    ) -> None:
        """Overwrite `results` where `mask` holds."""
        plan, width, offsets = self.plans[stage_index], self.widths[stage_index], np.flatnonzero(mask)
        criteria = StoppingCriteria(np.float64(self.criteria.tol), np.float64(max_evaluations))
        blocks = [offsets[start : start + width] for start in range(0, len(offsets), width)]
        padded_blocks = (np.pad(block, (0, width - len(block)), mode="edge") for block in blocks)
        # Dispatch is asynchronous, so the host reads the next block while the devices work.
        outputs = [self._dispatch(plan, criteria, indices[b], earlier_evaluations[b]) for b in padded_blocks]
        for block, output in zip(blocks, outputs, strict=True):
            assign_results(results, block, (array[: len(block)] for array in jax.device_get(output)))

    def _dispatch(
        self, plan: Plan, criteria: StoppingCriteria, indices: np.ndarray, earlier_evaluations: np.ndarray
    ) -> StageResult[Array]:
        width, sharding = len(indices), self._make_sharding(devices.AXIS)
        # Each host reads only the data sets of its own devices.
        is_local = np.zeros(width, bool)
        for shard_index in sharding.addressable_devices_indices_map((width,)).values():
            is_local[shard_index] = True
        arrays = self.data_sets.read_block(self.group, indices[is_local])
        block = jax.tree.map(
            lambda array: jax.make_array_from_process_local_data(sharding, array, (width, *array.shape[1:])),
            _Block(indices[is_local], earlier_evaluations[is_local], [*arrays]),
        )
        with jax.set_mesh(self.mesh):
            criteria = jax.device_put(criteria, self._make_sharding())
            results = _run_block(self.method_names, block, plan, *self.constants, criteria)
        # CPU devices share a few threads, which several pending collectives could all block.
        return jax.block_until_ready(results) if self.mesh.size > 1 and _is_cpu(self.mesh) else results

    def _run_unbatched(self, plan: Plan, indices: np.ndarray, earlier_evaluations: np.ndarray) -> HostResults:
        """Run `plan` eagerly on one data set at a time. The hosts take the data sets in turn."""
        is_shared = self.mesh.is_multi_process
        host_count, host_index = (jax.process_count(), jax.process_index()) if is_shared else (1, 0)
        results, offsets = make_invalid_results(self.dim, len(indices)), np.arange(len(indices))
        for offset in offsets[host_index::host_count]:
            arrays = [array[0] for array in self.data_sets.read_block(self.group, indices[[offset]])]
            model = None if has_missing_value(arrays) else self.group.layout.build_model(arrays)
            if model is not None and not has_index_out_of_range(model):
                key, evaluations = _fold_in(self.key, indices[offset]), earlier_evaluations[offset]
                # The conjugate method raises for an exact fit, which must fail only this data set.
                errors = () if model.structure.conjugacy is None else (ValueError,)
                with progress.show_progress(False), contextlib.suppress(*errors):
                    result = run_data_set(plan, key, model, self.criteria, evaluations, self.method_names)
                    assign_results(results, offset, result)
            progress.report_progress(host_count)
        gathered = (devices.gather_from_hosts(array, self.mesh) for array in results)
        return StageResult(*(array[offsets % host_count, offsets] for array in gathered))

    def _make_sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*axes))


def _is_cpu(mesh: Mesh) -> bool:
    return mesh.local_devices[0].platform == "cpu"


def _get_default_memory(mesh: Mesh) -> float:
    """Return the bytes of a block on one device: few on a CPU, and a quarter of an accelerator's memory."""
    return _CPU_MEMORY_BYTES if _is_cpu(mesh) else mesh.local_devices[0].memory_stats()["bytes_limit"] / 4


@functools.partial(jax.jit, static_argnums=0)
def _run_block(
    method_names: tuple[str, ...],
    block: _Block,
    plan: Plan,
    key: Array,
    layout: Layout,
    criteria: StoppingCriteria,
) -> StageResult[Array]:
    def run_element(
        element: _Block, plan: Plan, key: Array, layout: Layout, criteria: StoppingCriteria
    ) -> StageResult[NumericArray]:
        model, has_missing = layout.build_traced_model(element.arrays)
        key = jax.random.fold_in(jax.random.wrap_key_data(key), element.indices)
        result = run_data_set(plan, key, model, criteria, element.earlier_evaluations, method_names)
        is_invalid = has_missing | has_index_out_of_range(model)
        invalid_result = StageResult[NumericArray](*make_invalid_results(model.dim))
        return select_tree(is_invalid, invalid_result, result)

    run_shard = jax.vmap(run_element, (0, None, None, None, None))
    return devices.map_over_devices(run_shard, plan, key, layout, criteria)(block)
