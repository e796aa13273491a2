"""NumPy constants that are read in both precisions, and the patch of JAX that they need."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import dtypes

import bayesjax as bj
from bayesjax.core.boundary import entry_point
from bayesjax.numerics.precision import full_precision

POINT = np.zeros(2)


def build_closure():
    constant = np.full(2, 1 / 3)
    return lambda x: (x + constant)[0]


@entry_point
def evaluate_function(function):
    return jax.jit(lambda x: function(x))(POINT)


def evaluate_model(function):
    model = bj.Model({"x": bj.real(2)}, lambda p, d: 0.0, lambda p, d: function(p["x"]))
    return evaluate_function(model.log_density)


def test_jax_still_shares_constants_between_precisions():
    function = jax.jit(build_closure())
    function(POINT)
    with jax.enable_x64(True):
        try:
            is_exact = float(function(POINT)) == 1 / 3
        except TypeError, ValueError:
            is_exact = False
    assert not is_exact, "JAX has fixed its cache of constants: remove precision._isolate_constants"


@pytest.mark.parametrize("is_float32_first", [True, False])
@pytest.mark.parametrize("is_jitted", [True, False])
@pytest.mark.parametrize("evaluate", [evaluate_function, evaluate_model])
def test_constant_is_exact_in_both_precisions(evaluate, is_jitted, is_float32_first):
    """Proposals and module-level constants are read directly, and a model's functions when it is built."""
    function = build_closure()
    jitted = jax.jit(function)
    if is_float32_first:
        assert jitted(POINT) == np.float32(1 / 3)
    assert float(evaluate(jitted if is_jitted else function)) == 1 / 3
    assert jax.jit(lambda x: function(x))(POINT) == np.float32(1 / 3)


def test_patch_is_limited_to_its_scope_and_thread():
    original, array = dtypes.canonicalize_value, np.ones(2)
    cached = original(array)
    with full_precision(float64=False), ThreadPoolExecutor(1) as executor:
        assert dtypes.canonicalize_value(array) is not cached
        assert executor.submit(dtypes.canonicalize_value, array).result() is cached
    assert dtypes.canonicalize_value is original


def test_no_other_module_imports_a_private_name_of_a_dependency():
    private_import = re.compile(
        r"^ *(lazy )?(from|import) (?!bayesjax)[\w.]+(\._| import (.*, )?_)[a-z]", re.M
    )
    paths = Path(bj.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if private_import.search(path.read_text())] == ["precision.py"]
