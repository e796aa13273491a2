import gc
import os
from pathlib import Path

# The workers fill the cores already, and idle BLAS threads spin. NumPy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import bayesjax as bj

matplotlib.use("agg")
# Compiling is most of the suite's time, and many tests compile the same program.
cache_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", Path(__file__).parent / ".pytest_cache" / "jax")
jax.config.update("jax_compilation_cache_dir", str(cache_directory))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Tracing makes many short-lived objects.
gc.set_threshold(100_000)
# On a GPU, several test processes must share the memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True)
def doctest_names(doctest_namespace):
    doctest_namespace.update(bj=bj, jax=jax, jnp=jnp, np=np)


def pytest_runtest_teardown(item, nextitem):
    """Each compiled program holds memory maps, of which a process may have only so many."""
    if nextitem is not None and nextitem.path.parent != item.path.parent:
        jax.clear_caches()


@pytest.fixture
def assert_right():
    """Check that a result is reliable, precise enough to mean something, and within 4 errors of the truth."""

    def check(result, truth, tol=0.01, truth_error=0.0):
        assert result.reliable, result
        assert result.stderr <= tol
        assert abs(result.log_z - truth) <= 4 * np.hypot(result.stderr, truth_error) + 1e-9

    return check


@pytest.fixture
def count_compilations():
    """How many times a call lowers or compiles a function."""

    def count(call):
        events = []

        def listen(event, duration, **_):
            events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            call()
            quiet = len(events)
            jax.jit(lambda x: x + 1)(1.0)
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        assert len(events) > quiet, "the listener hears nothing"
        return sum("backend_compile" in event or "to_mlir" in event for event in events[:quiet])

    return count
