"""The floating-point scope that public calls run in.

JAX caches the conversion of a NumPy constant by identity, whatever the precision, for as long as any jaxpr
holds it. An array that is read in float32 and in float64 then fails to lower, or is silently rounded. Stored
traces do not avoid this, since tracing is what reads the cache. Inside `full_precision` a view is converted
instead, which has a cache entry of its own. JAX has no public hook for it, so this module replaces one
private name; tests/numerics/test_precision.py fails once that is needless or has no effect.
"""

import contextlib
import threading
from collections.abc import Iterator

import jax
import numpy as np
from jax._src import dtypes

_lock = threading.Lock()
_active_scopes: set[object] = set()
_thread_state = threading.local()
_canonicalize_value = dtypes.canonicalize_value


@contextlib.contextmanager
def full_precision(float64: bool) -> Iterator[None]:
    """Multiply matrices in full precision, which accelerators skip by default; optionally use float64."""
    x64_scope = jax.enable_x64(True) if float64 else contextlib.nullcontext()
    with jax.default_matmul_precision("highest"), x64_scope, _isolate_constants():
        yield


@contextlib.contextmanager
def _isolate_constants() -> Iterator[None]:
    """Bypass JAX's cache of converted constants in this thread. The last scope to exit removes the patch."""
    token, was_isolated = object(), getattr(_thread_state, "is_isolated", False)
    _thread_state.is_isolated = True
    with _lock:
        _active_scopes.add(token)
        dtypes.canonicalize_value = _canonicalize_view
    try:
        yield
    finally:
        _thread_state.is_isolated = was_isolated
        with _lock:
            _active_scopes.remove(token)
            if not _active_scopes:
                dtypes.canonicalize_value = _canonicalize_value


def _canonicalize_view(value: object) -> object:
    if type(value) is np.ndarray and getattr(_thread_state, "is_isolated", False):
        value = value.view()
    return _canonicalize_value(value)
