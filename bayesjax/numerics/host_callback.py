"""A call from compiled code to a Python function that itself compiles and runs JAX programs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import xla_client

from bayesjax.numerics.array_packing import pack_array, unpack_array
from bayesjax.numerics.precision import full_precision
from bayesjax.numerics.types import NumericArray, PyTree
from bayesjax.numerics.variates import PRNG_IMPLEMENTATION


def call_on_host[Result](function: Callable[..., Result], template: Result, *args: PyTree) -> Result:
    """Return ``function(*args)``, called eagerly when the compiled program reaches this point.

    `function` runs in the precision of the current trace, on a CPU, and under vmap once for each element.
    Its result is cast to the shapes and dtypes of `template`.
    """
    leaves, structure = jax.tree.flatten(args)
    arrays = [jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf) for leaf in leaves]
    key_implementations = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves]
    inputs = [(array.shape, array.dtype) for array in arrays]
    outputs = [(np.shape(leaf), jnp.result_type(leaf)) for leaf in jax.tree.leaves(template)]
    is_float64 = jnp.result_type(float) == np.float64

    def run(*buffers: NumericArray) -> list[NumericArray]:
        with (
            jax.core.eval_context(),
            jax.default_device(_get_callback_device()),
            jax.enable_x64(is_float64),
            full_precision(float64=False),
            jax.default_prng_impl(PRNG_IMPLEMENTATION),
        ):
            values = [
                unpack_array(np.asarray(buffer), *kind) for buffer, kind in zip(buffers, inputs, strict=True)
            ]
            values = [
                jax.random.wrap_key_data(jnp.asarray(value), impl=implementation) if implementation else value
                for value, implementation in zip(values, key_implementations, strict=True)
            ]
            results = jax.tree.leaves(function(*jax.tree.unflatten(structure, values)))
            return [pack_array(np.asarray(x, dtype)) for x, (_, dtype) in zip(results, outputs, strict=True)]

    shapes = [jax.eval_shape(pack_array, jax.ShapeDtypeStruct(*kind)) for kind in outputs]
    buffers = jax.pure_callback(run, shapes, *map(pack_array, arrays), vmap_method="sequential")
    results = [unpack_array(buffer, *kind) for buffer, kind in zip(buffers, outputs, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(template), results)


@functools.cache
def _get_callback_device() -> jax.Device:
    """Return a CPU device with its own thread pool.

    A callback blocks a thread of its caller's pool. A program started on that pool from inside the callback
    deadlocks once every thread is blocked, which on one core is always.
    """
    client = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]  # type: ignore[attr-defined]


def _is_key(leaf: PyTree) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
