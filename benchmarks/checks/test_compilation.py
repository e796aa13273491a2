import os
import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesjax as bj
from benchmarks.problems import unit_gaussian

MODEL = unit_gaussian(2).model


def on(y):
    return MODEL.with_data({"y": y[0], "shift": 0.0})


def program(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)


CALLS = {
    "bridge": lambda key, y, tol: bj.bridge_sampling(key, on(y), y[0] / 2 + y / 2**0.5),
    "smc": lambda key, y, tol: bj.smc(key, on(y), tol=10 * tol),
    "numpyro": lambda key, y, tol: bj.evidence(key, bj.from_numpyro(program, y), tol=tol),
    "formula": lambda key, y, tol: bj.evidence(
        key,
        bj.regression(f"y ~ x{tol > 0.006}", {"y": y[:, 0] > 0, f"x{tol > 0.006}": y[:, 1]}, "logit"),
        tol=tol,
    ),
    "probit": lambda key, y, tol: bj.sun.probit(y, y[::-1, 0] > 0, prior=bj.sun.normal(0, 2)).evidence(
        key, tol=tol
    ),
    "box": lambda key, y, tol: bj.gaussian.log_probability(key, y[:3, 0], np.eye(3) + tol, 0.0, tol=tol),
}


@pytest.mark.parametrize("name", CALLS)
def test_new_keys_data_and_tolerances_compile_nothing(name, count_compilations):
    first, second = np.random.default_rng(0).normal(size=(2, 512, 2))
    CALLS[name](jax.random.key(0), first, 0.01)
    key = jax.random.key(1)
    assert count_compilations(lambda: CALLS[name](key, second, 0.005)) == 0


def test_demo_is_correct_imports_little_and_uses_the_persistent_cache(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    code = "import runpy, sys; runpy.run_module('bayesjax', run_name='__main__'); print(*sys.modules)"

    def run():
        options = {"env": os.environ | settings, "check": True, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-c", code], **options).stdout.split(), set(tmp_path.iterdir())

    (output, written), (_, after) = run(), run()
    assert any("_run_iteration" in path.name for path in written) and after == written
    assert {"-257.23", "-259.86"} <= set(output)
    assert not {"numpyro", "blackjax", "optax", "scipy.stats", "pandas"} & set(output)
