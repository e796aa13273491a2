import pickle

import jax
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.core.observations import find_difference, summarize_batch, summarize_observations

RNG = np.random.default_rng(0)
REAL, X, Z = RNG.lognormal(size=(3, 60))
ORDER, ROWS, ALTERNATING = RNG.permutation(60), np.arange(60), np.arange(60) % 2
BINARY, DUMMY = RNG.random((2, 60)) < 0.5


def summarize_real(values, **rows):
    return summarize_observations(values, False, **rows)


def summarize_discrete(values, **rows):
    return summarize_observations(values, True, **rows)


def build_result(observations, log_z=0.0):
    return bj.Evidence.of(log_z, 0.01, bj.Status.OK, "given", observations=observations)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (summarize_real(np.log(REAL)), summarize_real(np.log(REAL.astype("float32")))),
        (summarize_real(REAL, covariates=[X]), summarize_real(REAL[ORDER].reshape(6, 10))),
        (summarize_real(REAL), summarize_observations(REAL, None)),
        (summarize_discrete(BINARY, covariates=[X]), summarize_discrete(BINARY * 1.0, covariates=[Z])),
        (summarize_discrete(BINARY, index=ROWS), summarize_discrete(BINARY[ORDER], index=ORDER)),
        (
            summarize_discrete(BINARY, covariates=[X, ROWS], index=ROWS + 7, name="y"),
            summarize_discrete(BINARY[ORDER], covariates=[np.c_[ROWS, X[ORDER]]], index=ROWS, name="z"),
        ),
        (
            summarize_discrete(BINARY, covariates=[DUMMY], index=ROWS),
            summarize_discrete(BINARY[ORDER], covariates=[DUMMY[ORDER]], index=ROWS),
        ),
    ],
)
def test_equivalent_observations_are_accepted(first, second):
    assert find_difference(first, second) is find_difference(second, first) is None


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (summarize_real(REAL), summarize_real(REAL[1:]), "60 and 59"),
        (summarize_real(REAL), summarize_real(2 * REAL), "values differ"),
        (summarize_real(REAL), summarize_real(REAL + 0.001 * (ROWS == 3)), "values differ"),
        (summarize_real(BINARY), summarize_discrete(BINARY), "probability mass to 0 and to 60"),
        (summarize_real(REAL), summarize_observations(REAL, ROWS < 5), "probability mass to 0 and to 5"),
        (
            summarize_discrete(ALTERNATING, index=ROWS),
            summarize_discrete(ALTERNATING, index=ROWS + 2),
            "rows",
        ),
        (
            summarize_discrete(BINARY, covariates=[X]),
            summarize_discrete(BINARY[ORDER], covariates=[X]),
            "rows",
        ),
        (
            summarize_discrete(BINARY, covariates=[X]),
            summarize_discrete(BINARY[ORDER], covariates=[Z]),
            "rows",
        ),
        (summarize_discrete(BINARY, name="a"), summarize_discrete(BINARY[ORDER], name="b"), "rows"),
    ],
)
def test_compare_rejects_different_observations(first, second, message):
    with pytest.raises(ValueError, match=f"different observations.*{message}"):
        bj.compare({"a": build_result(first), "unknown": build_result(None), "b": build_result(second)})


def test_results_for_different_data_stack_and_share_one_structure():
    results = [build_result(summarize_real(values)) for values in (REAL, X[:30])]
    stacked = pickle.loads(pickle.dumps(jax.tree.map(lambda *leaves: np.stack(leaves), *results)))
    bj.compare({"a": stacked[1], "b": jax.jit(lambda result: result)(results[1])})
    with pytest.raises(ValueError, match="in data set 1, they have 30 and 60"):
        bj.compare({"a": stacked, "b": results[0]})


def test_batch_summary_reads_a_bounded_number_of_data_sets():
    indices = []
    batch = summarize_batch(lambda index: indices.append(index) or summarize_real(REAL + index), 1000)
    assert len(indices) == 32
    assert find_difference(batch, summarize_batch(lambda index: summarize_real(REAL + index), 1000)) is None
    assert "in data set 32" in find_difference(batch, summarize_real(REAL))


def test_compare_under_jit_returns_nan_for_different_observations():
    compute_probability = jax.jit(lambda a, b: bj.compare({"a": a, "b": b}).probability["a"])
    result = build_result(summarize_real(REAL))
    assert compute_probability(result, build_result(summarize_real(REAL[ORDER]))) == pytest.approx(0.5)
    for other in summarize_real(REAL[1:]), summarize_real(X), summarize_discrete(REAL):
        assert np.isnan(compute_probability(result, build_result(other)))
