import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import bayesjax as bj


def compute_flat_likelihood(params, data):
    return 0.0


MODEL = bj.Model.from_priors(
    {"a": dist.Normal(1.0, 2.0), "b": dist.Gamma(3.0, 2.0), "c": dist.Normal(0.0, 1.0).expand([2])},
    compute_flat_likelihood,
)
EXACT_BLOCK = bj.gibbs.block("a", lambda state, data: dist.Normal(1.0, 2.0))
METROPOLIS_BLOCK = bj.gibbs.metropolis(["b", "c"])


@pytest.mark.parametrize(
    ("blocks", "labels", "message"),
    [
        ([EXACT_BLOCK, bj.gibbs.metropolis("b")], (), r"no block updates the parameters \['c'\]"),
        ([EXACT_BLOCK, METROPOLIS_BLOCK, bj.gibbs.metropolis("a")], (), r"\['a'\] are in more than one"),
        ([EXACT_BLOCK, METROPOLIS_BLOCK, bj.gibbs.metropolis("d")], (), r"blocks name \['d'\]"),
        ([EXACT_BLOCK, print], (), "blocks must be a list"),
        ([EXACT_BLOCK, METROPOLIS_BLOCK], ("c",), "the first block must be"),
        ([EXACT_BLOCK, METROPOLIS_BLOCK], ("a", "c"), "share a first axis"),
    ],
)
def test_sampler_rejects_invalid_blocks_and_labels(blocks, labels, message):
    with pytest.raises(ValueError, match=message):
        bj.gibbs.sampler(MODEL, blocks, labels=labels)


def test_sample_rejects_block_with_wrong_shape_or_names():
    wrong_shape = bj.gibbs.block("a", lambda state, data: dist.Normal(1.0, 2.0).expand([3]))
    with pytest.raises(ValueError, match=r"'a' with shape \(3,\)"):
        bj.gibbs.sampler(MODEL, [wrong_shape, METROPOLIS_BLOCK]).sample(jax.random.key(0))
    missing_name = bj.gibbs.block(["a", "b"], lambda state, data: dist.Normal(1.0, 2.0))
    with pytest.raises(ValueError, match=r"exactly \['a', 'b'\]"):
        bj.gibbs.sampler(MODEL, [missing_name, bj.gibbs.metropolis("c")]).sample(jax.random.key(0))


def test_sample_rejects_conditional_that_contradicts_model():
    inconsistent = bj.gibbs.block("a", lambda state, data: dist.Normal(1.0, 2.1))
    with pytest.raises(ValueError, match=r"block \['a'\] is not proportional"):
        bj.gibbs.sampler(MODEL, [inconsistent, METROPOLIS_BLOCK]).sample(jax.random.key(0))


def test_sample_matches_prior_moments_for_flat_likelihood():
    draws = bj.gibbs.probit(np.zeros((4, 1)), [0, 1, 1, 1], prior=(2.0, 3.0)).sample(jax.random.key(0))
    assert draws.reliable and draws["beta"].shape == (8, 1000, 1) and draws.ess > 4000
    assert abs(draws["beta"].mean() - 2) < 4 * 3 / np.sqrt(draws.ess)
    assert abs(draws["beta"].std() - 3) < 4 * 3 / np.sqrt(draws.ess)
