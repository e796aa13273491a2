import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import bayesjax as bj
from bayesjax.batch.data_sets import DataSets
from bayesjax.engine import progress
from bayesjax.estimators.third_order import ITERATION_SIZE
from bayesjax.numerics.precision import full_precision
from tests.batch.problems import BLOCK_MEMORY, GridSum, assert_matches_closed_form

KEY, PLAN = jax.random.key(0), bj.Plan([GridSum()])
Y = np.random.default_rng(0).integers(-3, 4, (24, 12)) * 1.0
run_stages = functools.partial(bj.evidence_batch, memory=BLOCK_MEMORY)


@pytest.fixture(scope="module")
def results(model):
    return run_stages(KEY, model, {"y": Y})


def assert_same_estimates(actual, expected):
    np.testing.assert_allclose(actual.log_z, expected.log_z, rtol=1e-12, equal_nan=False)
    np.testing.assert_array_equal(actual.diagnostics["evaluations"], expected.diagnostics["evaluations"])


def test_results_depend_only_on_key_index_and_data_set(model, results, tmp_path):
    assert_matches_closed_form(results, Y)
    np.save(tmp_path / "y.npy", Y)
    for container in (Y.tolist(), pd.DataFrame(Y), np.load(tmp_path / "y.npy", "r")):
        assert_same_estimates(run_stages(KEY, model, {"y": container}), results)
    assert_same_estimates(run_stages(KEY, model, [{"y": y} for y in Y[:20]], chunk_size=7), results[:20])
    other = run_stages(jax.random.key(1), model, {"y": Y})
    assert (np.abs(other.log_z - results.log_z) > 0).all()


def test_block_width_and_dtype_do_not_change_results(model):
    expected = bj.evidence_batch(KEY, model, {"y": Y[:9]}, plan=PLAN)
    actual = bj.evidence_batch(KEY, model, {"y": Y[:9].astype("float32")}, plan=PLAN, memory=1e5)
    assert_same_estimates(actual, expected)
    np.testing.assert_allclose(actual.stderr, expected.stderr, rtol=1e-9)


@pytest.mark.usefixtures("results")
def test_new_count_key_or_tolerance_compiles_nothing(model, count_compilations):
    key = jax.random.key(3)
    assert count_compilations(lambda: run_stages(key, model, {"y": Y[:13] + 1}, tol=0.001)) == 0


def test_small_tolerance_takes_more_iterations_for_any_chunk_size(model, results):
    precise, chunked = (run_stages(KEY, model, {"y": Y}, tol=2e-4, chunk_size=n) for n in (None, 20))
    assert_matches_closed_form(precise, Y)
    assert_same_estimates(chunked, precise)
    first_counts, counts = results.diagnostics["evaluations"], precise.diagnostics["evaluations"]
    assert precise.stderr.max() <= 2e-4 and np.median(counts - first_counts) >= ITERATION_SIZE
    # The search is counted.
    assert first_counts.min() > ITERATION_SIZE + 32


def test_invalid_data_sets_fail_and_change_no_other(model):
    y, sd = Y.copy(), np.geomspace(0.1, 100, len(Y))
    valid = bj.evidence_batch(KEY, model, {"y": y[:12], "sd": sd[:12]}, plan=PLAN)
    assert_matches_closed_form(valid, Y[:12], sd[:12])
    y[0, 3], y[5, 0], sd[9] = np.nan, np.inf, 0
    with pytest.warns(bj.EvidenceWarning, match=r"in \d of 12"):
        results = bj.evidence_batch(KEY, model, {"y": y[:12], "sd": sd[:12]}, plan=PLAN)
    assert np.flatnonzero(np.isnan(results.log_z)).tolist() == [0, 5, 9]
    assert results.status[0] == bj.Status.INVALID_INPUT
    np.testing.assert_array_equal(results.log_z[results.reliable], valid.log_z[results.reliable])

    table = bj.compare({"a": results, "b": valid})
    np.testing.assert_array_equal(table.probability["a"], np.where(results.reliable, 0.5, np.nan))
    assert table.to_frame().loc[(1, "b"), "probability"] == 0.5 and "9 reliable" in repr(table)
    assert results.to_frame().loc[0, "status"] == "INVALID_INPUT" and results[1].log_z == results.log_z[1]


def test_hyperparameter_settings_share_observations(model):
    data_sets = DataSets(model, {"y": Y[0], "sd": np.arange(1.0, 4)})
    assert list(data_sets.columns) == ["data['sd']"]
    np.testing.assert_equal(data_sets.load_model(2).data, {"y": Y[0], "sd": 3.0})


def test_padding_leaves_density_unchanged(model):
    samples, point = [Y.ravel()[:length] + 5 for length in (12, 3, 7, 12, 1)], np.full(1, 0.3)
    with full_precision(float64=True):
        data_sets = DataSets(model, {"y": samples})
        assert [group.length for group in data_sets.groups] == [12, 1]
        group = data_sets.groups[0]
        densities = jax.jit(jax.vmap(lambda x: group.layout.build_traced_model(x)[0].log_density(point)))(
            data_sets.read_block(group, group.indices)
        )
    expected = [
        -(np.sum((y - 0.3) ** 2 + np.log(2 * np.pi)) + 0.15**2 + np.log(8 * np.pi)) / 2 for y in samples
    ]
    np.testing.assert_allclose(densities, expected[:4], rtol=1e-12)


def test_time_series_is_not_padded(model):
    def compute_log_likelihood(params, data):
        return -jnp.sum((jnp.diff(data["y"]) - params["mean"]) ** 2)

    series = bj.Model(model.params, model.log_prior, compute_log_likelihood, model.data)
    with full_precision(float64=True):
        groups = DataSets(series, {"y": [Y[1], Y[2], Y[3, :4]]}).groups
    assert [(group.indices.tolist(), group.length) for group in groups] == [([0, 1], None), ([2], None)]


def test_progress_counts_data_sets(model, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_stages(KEY, model, {"y": Y})
    assert "data sets" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": Y, "sd": np.ones(3)}, "same, positive number"),
        ({"y": Y[:0]}, "same, positive number"),
        ({"y": Y[0]}, "same, positive number"),
        ({"y": Y[0, :5]}, r"data\['y'\] must have the model's shape"),
        ({"z": Y}, "has only"),
        ((Y, 2.0), "structure"),
        ({"y": Y.astype(str)}, "must hold numbers"),
    ],
)
def test_invalid_data_raises_with_argument_name(model, data, message):
    with pytest.raises(ValueError, match=message):
        run_stages(KEY, model, data)
