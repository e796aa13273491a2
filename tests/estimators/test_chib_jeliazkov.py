import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import binom

import bayesjax as bj

KEY = jax.random.key(0)


def compute_log_likelihood(params, data):
    return jnp.where(params["p"] > data["nan_threshold"], jnp.nan, binom.logpmf(data["k"], 10, params["p"]))


MODEL = bj.Model(
    {"p": bj.interval(0, 1)}, lambda params, data: 0.0, compute_log_likelihood, {"k": 1, "nan_threshold": 2.0}
)
PROPOSAL = bj.variational.StudentT(np.full(1, -1.8), np.ones(1))


def test_chib_jeliazkov_stderr_is_calibrated_on_beta_binomial(seed_count=30, proposal=PROPOSAL):
    results = [
        bj.chib_jeliazkov(jax.random.key(seed), MODEL, proposal=proposal) for seed in range(seed_count)
    ]
    scores = np.array([(result.log_z + np.log(11)) / result.stderr for result in results])
    assert abs(scores.mean()) < 4 / np.sqrt(seed_count) and abs(scores.std() - 1) < 4 / np.sqrt(
        2 * seed_count
    )
    assert np.mean([result.draws["p"] for result in results]) == pytest.approx(2 / 12, abs=0.002)


def test_chib_jeliazkov_returns_nan_density_for_nan_likelihood():
    with pytest.warns(bj.EvidenceWarning, match="NAN_DENSITY"):
        result = bj.chib_jeliazkov(KEY, MODEL.with_data({"k": 1, "nan_threshold": 0.3}), proposal=PROPOSAL)
    assert np.isnan(result.log_z)


def test_chib_jeliazkov_returns_poor_overlap_for_distant_proposal():
    with pytest.warns(bj.EvidenceWarning, match="POOR_OVERLAP"):
        result = bj.chib_jeliazkov(
            KEY, MODEL, proposal=bj.variational.StudentT(np.full(1, 15.0), np.full(1, 0.1))
        )
    assert np.isnan(result.log_z)
