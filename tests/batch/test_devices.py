import jax
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.batch import blocks
from bayesjax.batch.data_sets import DataSets
from bayesjax.estimators.mode_importance import Fit, ModeImportanceSampling
from bayesjax.estimators.searches import ModeSearch
from bayesjax.numerics import devices
from bayesjax.numerics.precision import full_precision
from bayesjax.search.mode_search import SearchOptions
from tests.batch.lowering import assert_lowers_for_gpu_and_tpu
from tests.batch.multi_host_run import assert_hosts_match_one_device

KEY = jax.random.key(0)


def test_two_hosts_of_two_devices_match_one_device(tmp_path):
    assert assert_hosts_match_one_device("plan", tmp_path) == 1


def test_hosts_that_choose_different_stages_run_unbatched(model, monkeypatch):
    stages = (blocks.Stage(bj.Plan([ModeSearch()]), 1),)
    monkeypatch.setattr(blocks, "choose_stages", lambda pilot: stages)
    with full_precision(float64=True):
        data_sets, mesh = DataSets(model, {"y": np.zeros((3, 12))}), devices.make_mesh(jax.devices())
        batch = blocks.BatchRunner(KEY, data_sets, None, 0.01, None, mesh, None)
    assert batch._choose_schedule().stages == stages
    monkeypatch.setattr(devices, "gather_from_hosts", lambda value, mesh: np.stack([value, value ^ 1]))
    assert batch._choose_schedule().stages == ()


def test_invalid_devices_raise(model):
    with pytest.raises(ValueError, match="list of JAX devices"):
        bj.evidence_batch(KEY, model, {"y": np.zeros((3, 12))}, devices=2)
    with pytest.raises(ValueError, match="list of JAX devices"):
        bj.evidence(KEY, model, devices=2)


def test_plan_lowers_for_gpu_and_tpu(model):
    search = ModeSearch(SearchOptions(resolves_conflicts=False))
    plan = bj.Plan([search, ModeImportanceSampling(assume_unimodal=True, last_fit=Fit.LAPLACE)])
    assert_lowers_for_gpu_and_tpu(
        lambda y: bj.evidence_batch(KEY, model, {"y": y}, plan=plan).log_z,
        np.ones((2, 12), "float32"),
        min_product_count=5,
    )
