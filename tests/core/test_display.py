import subprocess
import sys

import jax
import numpy as np
import pytest

import bayesjax as bj

NAME = "<img src=x onerror=alert(1)> & $a$"


def build_result(log_z, status=0):
    return bj.Evidence.of(log_z, 0.01, status, "given")


def test_html_escapes_names():
    frame = {NAME: [1.0, 2.0, 4.0, 3.0], "y": [NAME, "b", NAME, "b"]}
    for result in (
        bj.compare({NAME: build_result(0.0), "b": build_result(-4.0)}),
        bj.Draws({NAME: np.ones((1, 5))}),
        bj.Evidence.of(0.0, 0.1, 0, NAME),
        bj.regression(f"y ~ `{NAME}`", frame, "logit"),
    ):
        assert "<img" not in result._repr_html_() and "&lt;img" in result._repr_html_()
        assert NAME in repr(result)


@pytest.mark.parametrize(
    ("log_bayes_factor", "strength"),
    [(0.9, "weak"), (1.1, "positive"), (3.1, "strong"), (5.1, "very strong")],
)
def test_strength_follows_kass_and_raftery(log_bayes_factor, strength):
    table = bj.compare({"a": build_result(0.0), "b": build_result(log_bayes_factor)})
    assert table.strength("a", "b") == table.strength("b", "a") == f"{strength} evidence for 'b' over 'a'"
    assert table.to_frame().loc["b", "probability"] == table.probability["b"]


def test_failed_result_displays_advice():
    failed = build_result(1.0, bj.Status.POOR_OVERLAP)
    assert (
        bj.Status.POOR_OVERLAP.advice in repr(failed)
        and bj.Status.POOR_OVERLAP.advice in failed._repr_html_()
    )
    assert not hasattr(failed.to_arviz(), "posterior") and np.isnan(failed.to_frame().log_z[0])
    assert jax.eval_shape(lambda x: build_result(x), 1.0)._repr_html_() is None


def test_missing_extra_raises_with_install_command():
    code = """
import sys
sys.modules.update(dict.fromkeys(["arviz", "formulaic", "matplotlib", "pandas", "pymc", "xarray"]))
import bayesjax as bj
result = bj.Evidence.of(0.0, 0.1, 0, "given")
[getattr(bj, name) for name in bj.__all__]
calls = result.to_frame, result.to_arviz, lambda: bj.regression("y ~ x", {}), lambda: bj.from_pymc(None)
for call in *calls, lambda: bj.plot.probabilities({"a": 1.0}):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    lines = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout.splitlines()
    extras = [line.split("[")[1].split("]")[0] for line in lines]
    assert extras == ["formula", "arviz", "formula", "pymc", "plot"]
