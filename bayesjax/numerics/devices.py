"""Sharding of work over devices and hosts."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec
lazy from jax.experimental import multihost_utils

from bayesjax.numerics.types import PyTree

AXIS = "draws"


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """Return a mesh with the one axis that `map_over_devices` uses."""
    if (
        not isinstance(devices, Sequence)
        or not devices
        or not all(isinstance(device, jax.Device) for device in devices)
    ):
        raise ValueError(f"devices must be a list of JAX devices, such as jax.devices(); got {devices!r}")
    process_indices = {device.process_index for device in devices} | {jax.process_index()}
    if len(process_indices) not in (1, jax.process_count()):
        raise ValueError("devices must belong either to this process only or to every process")
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


def shard_over_devices(devices: Sequence[jax.Device] | None) -> contextlib.AbstractContextManager[object]:
    """Return a scope in which `chunked_map` divides its points among these devices."""
    return contextlib.nullcontext() if devices is None else jax.set_mesh(make_mesh(devices))


def get_shard_count() -> int:
    """Return the number of devices along `AXIS` in the current mesh, or 1 if it is absent or manual."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[AXIS] if AXIS in mesh.auto_axes else 1


def map_over_devices(function: Callable[..., PyTree], *replicated: PyTree) -> Callable[[PyTree], PyTree]:
    """Run ``function(shard, *replicated)`` on each device's slice of the leading axis, and gather."""

    def run_and_gather(shard: PyTree, replicated: tuple[PyTree, ...]) -> PyTree:
        return jax.lax.all_gather(function(shard, *replicated), AXIS, tiled=True)

    # Each device runs loops of its own length, which check_vma would reject.
    in_specs = (PartitionSpec(AXIS), PartitionSpec())
    sharded = jax.shard_map(
        run_and_gather, in_specs=in_specs, out_specs=PartitionSpec(), axis_names={AXIS}, check_vma=False
    )
    return lambda arrays: sharded(arrays, replicated)


def replicate(array: PyTree) -> PyTree:
    """Replicate `array` on each device, so that every host can read it."""
    return jax.lax.with_sharding_constraint(array, PartitionSpec()) if get_shard_count() > 1 else array


def gather_from_hosts(values: np.ndarray, mesh: Mesh) -> np.ndarray:
    """Return each process's array, stacked along a new leading axis."""
    if not mesh.is_multi_process:
        return values[None]
    return np.asarray(multihost_utils.process_allgather(values))
