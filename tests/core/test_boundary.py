import warnings

import jax
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.core.boundary import entry_point, unwrap_entry_point


@entry_point
def build_draws(status):
    return bj.Draws(np.zeros(3), status=status)


def test_entry_point_warns_of_failure_unless_unwrapped():
    with pytest.warns(bj.EvidenceWarning, match="build_draws: NOT_CONVERGED"):
        build_draws(int(bj.Status.NOT_CONVERGED))
    with warnings.catch_warnings(action="error"):
        assert unwrap_entry_point(build_draws)(bj.Status.NOT_CONVERGED).status == bj.Status.NOT_CONVERGED


def test_predicates_of_results_support_logical_negation():
    predicates = [
        build_draws(0).reliable,
        bj.Draws(np.zeros(3), exact=True).exact,
        jax.tree.leaves(entry_point(lambda: {"converged": (True,)})())[0],
    ]
    assert [~predicate for predicate in predicates] == [False] * 3
