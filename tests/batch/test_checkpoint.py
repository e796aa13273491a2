import dataclasses
import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import bayesjax as bj
from bayesjax.batch.blocks import BatchRunner
from bayesjax.batch.data_sets import DataSets
from bayesjax.batch.resumption import Checkpoint
from bayesjax.numerics.devices import make_mesh
from bayesjax.numerics.precision import full_precision
from tests.batch.problems import BLOCK_MEMORY, GridSum, assert_matches_closed_form

KEY = jax.random.key(0)
Y = np.arange(240.0).reshape(20, 12) % 7 - 3
FORMAT_1 = Path(__file__).parent / "format_1"
# Written by the release that used format 1, from Y_WITH_FAILURES with SMALL_BUDGET.
FORMAT_1_UNFINISHED = Path(__file__).parent / "format_1_unfinished"
Y_WITH_FAILURES = Y.copy()
Y_WITH_FAILURES[[3, 11], 0] = np.nan, np.inf
SMALL_BUDGET = {"tol": 8e-4, "max_evaluations": 2100}
# The lowest, median and highest estimate, and the extremes of the one array.
MAX_AUDITED_COUNT = 5


@pytest.fixture
def computed_indices(monkeypatch):
    """The indices of the data sets that have been computed rather than read."""
    indices, run = [], BatchRunner.run
    monkeypatch.setattr(BatchRunner, "run", lambda self, chunk: indices.extend(chunk) or run(self, chunk))
    return indices


def run_batch(model, directory, key=KEY, y=Y, **options):
    return bj.evidence_batch(
        key, model, {"y": y}, directory, **{"chunk_size": 5, "memory": BLOCK_MEMORY} | options
    )


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_interrupted_run_resumes_to_same_results(model, tmp_path, monkeypatch, computed_indices, failure):
    uninterrupted = run_batch(model, None)

    def fail_on_third_chunk(descriptor):
        if len(list(tmp_path.glob("*.npz"))) == 2:
            os.ftruncate(descriptor, 100)
            raise failure

    with monkeypatch.context() as patch, pytest.raises(type(failure)) as caught:
        patch.setattr(os, "fsync", fail_on_third_chunk)
        run_batch(model, tmp_path)
    assert not isinstance(failure, OSError) or "No space left on device: cannot write" in str(caught.value)
    computed_indices.clear()
    resumed = run_batch(model, tmp_path)
    assert computed_indices == list(range(10, 20))
    assert resumed.reliable.all() and resumed.to_frame().equals(uninterrupted.to_frame())
    assert len(list(tmp_path.iterdir())) == 4


def test_damaged_chunks_are_recomputed(model, tmp_path, computed_indices):
    expected = run_batch(model, tmp_path)
    first, _, third, fourth = sorted(tmp_path.iterdir())
    first.write_bytes(first.read_bytes()[:-40])
    content = third.read_bytes()
    third.write_bytes(content.replace(expected.log_z[11].tobytes(), np.float64(-1).tobytes()))
    fourth.write_bytes(b"")
    computed_indices.clear()
    assert run_batch(model, tmp_path, chunk_size=8).to_frame().equals(expected.to_frame())
    assert computed_indices == [*range(5), *range(10, 20)]


def test_different_call_raises_and_leaves_files_unchanged(model, tmp_path):
    run_batch(model, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    changed = Y.copy()
    changed[13, 2] += 1e-9
    shifted = dataclasses.replace(model, log_prior=lambda p, data: model.log_prior(p, data) + 1e-6)
    for other, options, cause in [
        (model, {"key": jax.random.key(1)}, "key"),
        (model, {"y": changed}, "data"),
        (model.with_data(model.data | {"sd": 3.0}), {}, "data"),
        (model, {"tol": 0.001}, "tol"),
        (model, {"plan": bj.Plan([GridSum()])}, "plan"),
        (shifted, {}, "model"),
    ]:
        with pytest.raises(ValueError, match=f"made with another {cause}"):
            run_batch(other, tmp_path, **options)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_format_1_opens(model, tmp_path, computed_indices):
    shutil.copytree(FORMAT_1, tmp_path / "run")
    results = run_batch(model, tmp_path / "run", y=Y.tolist())
    assert computed_indices[-10:] == list(range(10, 20)) and len(computed_indices) <= 10 + MAX_AUDITED_COUNT
    assert_matches_closed_form(results, Y)
    np.testing.assert_array_equal(results.log_z[:5], np.load(min(FORMAT_1.iterdir()))["raw_log_z"])


def test_data_digest_does_not_depend_on_dtype_or_container(model):
    digests = [DataSets(model, {"y": y}).compute_digest() for y in (Y, Y.astype(int).tolist(), Y + 1)]
    assert digests[0] == digests[1] != digests[2]


def test_later_format_or_file_path_raises(model, tmp_path):
    np.savez(tmp_path / "chunk-0-5.npz", format=3)
    with pytest.raises(ValueError, match="format 3; upgrade"):
        run_batch(model, tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        run_batch(model, tmp_path / "chunk-0-5.npz")


@pytest.mark.filterwarnings("ignore::bayesjax.EvidenceWarning")
def test_format_1_keeps_every_status_until_max_evaluations_grows(model, tmp_path, computed_indices):
    directory = shutil.copytree(FORMAT_1_UNFINISHED, tmp_path / "run")
    chunks = [np.load(path) for path in sorted(directory.iterdir())]
    stored = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in ("raw_log_z", "status")}
    assert {bj.Status.OK, bj.Status.IMPRECISE, bj.Status.INVALID_INPUT} < set(stored["status"])

    results = run_batch(model, directory, y=Y_WITH_FAILURES, **SMALL_BUDGET)
    assert results.reliable.sum() == 18
    np.testing.assert_equal({"raw_log_z": results.raw_log_z, "status": results.status}, stored)
    assert len(computed_indices) <= MAX_AUDITED_COUNT and len(list(directory.iterdir())) == len(chunks)

    results = run_batch(model, directory, y=Y_WITH_FAILURES, tol=8e-4, max_evaluations=2e4)
    is_imprecise = stored["status"] == bj.Status.IMPRECISE
    assert (results.status[is_imprecise] == bj.Status.OK).all()
    assert_matches_closed_form(results[is_imprecise], Y[is_imprecise])
    np.testing.assert_array_equal(results.raw_log_z[~is_imprecise], stored["raw_log_z"][~is_imprecise])


def test_format_1_results_that_are_not_reproduced_are_recomputed(model, tmp_path):
    directory = shutil.copytree(FORMAT_1, tmp_path / "run")
    fields = dict(np.load(path := min(directory.iterdir())))
    fields["raw_log_z"][2] -= 48
    np.savez(path, **fields)
    assert_matches_closed_form(run_batch(model, directory), Y)


def test_larger_max_evaluations_reruns_only_imprecise_data_sets(model, tmp_path, computed_indices):
    tol = np.median(run_batch(model, None).stderr)
    with pytest.warns(bj.EvidenceWarning, match="IMPRECISE"):
        first = run_batch(model, tmp_path, tol=tol, max_evaluations=600)
        computed_indices.clear()
        repeated = run_batch(model, tmp_path, tol=tol, max_evaluations=600)
    assert not computed_indices and repeated.to_frame().equals(first.to_frame())

    finished = run_batch(model, tmp_path, tol=tol)
    assert computed_indices == np.flatnonzero(first.status).tolist() and len(computed_indices) == 10
    assert (finished.status == bj.Status.OK).all()
    assert finished.to_frame().equals(run_batch(model, None, tol=tol).to_frame())
    computed_indices.clear()
    assert run_batch(model, tmp_path, tol=tol, max_evaluations=600).to_frame().equals(finished.to_frame())
    assert not computed_indices


def test_edit_that_affects_one_data_set_is_rejected(model, tmp_path):
    def compute_clipped_likelihood(params, data):
        return norm.logpdf(jnp.clip(data["y"], -5, 5), params["mean"]).sum()

    y = Y.copy()
    y[7, 0] = 9
    run_batch(model, tmp_path, y=y)
    with pytest.raises(ValueError, match="another model"):
        run_batch(dataclasses.replace(model, log_likelihood=compute_clipped_likelihood), tmp_path, y=y)


def test_equal_model_with_another_fingerprint_reuses_results(model, tmp_path, computed_indices, monkeypatch):
    first = run_batch(model, tmp_path)
    computed_indices.clear()
    monkeypatch.setattr(bj.Model, "compute_fingerprint", lambda self: "after an upgrade")
    assert run_batch(model, tmp_path).to_frame().equals(first.to_frame())
    assert 0 < len(computed_indices) <= MAX_AUDITED_COUNT


def test_changed_global_of_numpy_function_is_rejected(tmp_path):
    limits = [np.inf]

    def compute_log_likelihood(params, y):
        return -0.5 * np.sum((np.minimum(y, limits[0]) - params["mean"]) ** 2)

    model = bj.from_numpy(
        {"mean": bj.real()},
        lambda p, y: -0.5 * (p["mean"] ** 2 + np.log(2 * np.pi)),
        compute_log_likelihood,
        Y[0],
    )
    y = Y.copy()
    y[7, 0] = 9
    with full_precision(float64=True):
        batch = BatchRunner(KEY, DataSets(model, y), None, 0.01, None, make_mesh(jax.devices()), None)
        checkpoint = Checkpoint(tmp_path, batch)
        checkpoint.save(np.arange(len(y)), np.zeros((len(y), 7)), np.zeros((len(y), 8, 1)))
    limits[0] = 5
    with pytest.raises(ValueError, match="another model"):
        bj.evidence_batch(KEY, model, y, tmp_path)


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)], ids=["same call", "different keys"])
def test_concurrent_writers_finish_and_can_resume(model, tmp_path, monkeypatch, computed_indices, seeds):
    keys = [jax.random.key(seed) for seed in seeds]
    expected = [run_batch(model, None, key).to_frame() for key in keys]
    barrier = threading.Barrier(2)
    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(os, "fsync", lambda descriptor: barrier.wait(timeout=100))
        results = list(pool.map(lambda key: run_batch(model, tmp_path, key), keys))
    computed_indices.clear()
    for key, result, frame in zip(keys, results, expected, strict=True):
        assert result.to_frame().equals(frame) and run_batch(model, tmp_path, key).to_frame().equals(frame)
    assert not computed_indices and len(list(tmp_path.iterdir())) == 4 * len(set(seeds))
