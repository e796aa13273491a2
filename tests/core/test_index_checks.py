"""Indices out of range and accidental n x n broadcasts raise; deliberate uses of either do not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm

import bayesjax as bj
from bayesjax.core.broadcast_checks import check_broadcasting
from bayesjax.core.index_checks import check_indices, has_index_out_of_range

GROUPS, Y = np.repeat([0, 1, 2], 2), np.array([0.3, -1.0, 2.0, 1.4, 0.1, 0.9])


def build_model(log_likelihood, **data):
    priors = {"a": dist.Normal().expand([3])}
    return bj.Model.from_priors(priors, lambda params, data: log_likelihood(params["a"], **data), data)


INDEXING = {
    "gather": lambda a, group: a[group] @ Y,
    "take": lambda a, group: jnp.take(a, group) @ Y,
    "two axes": lambda a, group: jnp.outer(a, a[:2])[group, group % 2] @ Y,
    "vmap": lambda a, group: jax.vmap(lambda index: a[index])(group) @ Y,
    "scan": lambda a, group: jax.lax.scan(lambda total, index: (total + a[index], None), 0.0, group)[0],
    "cond": lambda a, group: jax.lax.cond(a[0] < 9, lambda: a[group] @ Y, lambda: a[0]),
    "while": lambda a, group: jax.lax.while_loop(
        lambda state: state[0] < 6, lambda state: (state[0] + 1, state[1] + a[group[state[0]]]), (0, 0.0)
    )[1],
    "segment_sum": lambda a, group: jax.ops.segment_sum(Y, group, 3) @ a,
    "one_hot": lambda a, group: Y @ jax.nn.one_hot(group, 3) @ a,
}


@pytest.mark.parametrize("name", INDEXING)
def test_codes_that_start_at_one_raise_and_name_the_array(name):
    assert not check_indices(build_model(INDEXING[name], group=GROUPS))
    with pytest.raises(
        ValueError, match=r"data\['group'\] has an index out of range for an axis of length 3"
    ):
        check_indices(build_model(INDEXING[name], group=GROUPS + 1))


@pytest.mark.parametrize(
    "log_likelihood",
    [
        lambda a, group: jnp.where(group < 3, a[group], 0) @ Y,
        lambda a, group: ((group < 3) * a[group]) @ Y,
        lambda a, group: a.at[group].get(mode="fill", fill_value=0) @ Y,
        lambda a, group: jnp.take(a, group, mode="clip") @ Y,
        lambda a, group: jax.ops.segment_sum(Y, group, 3) @ a,
        lambda a, group: a[group - 3] @ Y,
        lambda a, group: jnp.interp(100 * a[0], np.arange(3.0), a),
    ],
)
def test_masked_padded_and_negative_indices_are_allowed(log_likelihood):
    assert not check_indices(build_model(log_likelihood, group=np.array([0, 1, 2, 3, 3, 1])))


def test_index_check_under_vmap_marks_only_the_invalid_data_set():
    model = build_model(INDEXING["gather"], group=GROUPS)
    detect_invalid = jax.vmap(lambda group: has_index_out_of_range(model.with_data({"group": group})))
    assert detect_invalid(np.stack([GROUPS, GROUPS + 1])).tolist() == [False, True]


@pytest.mark.parametrize(
    "log_likelihood",
    [
        lambda a, column, y: norm.logpdf(column, a[0] + a[1] * y).sum(),
        lambda a, column, y: norm.logpdf(y, a[0] + a[1] * column, jnp.exp(a[2])).sum(),
        lambda a, column, y: dist.Bernoulli(logits=a[0] * y).log_prob(column > 0).sum(),
        lambda a, column, y: -jnp.mean((column - a[GROUPS]) ** 2),
        lambda a, column, y: jnp.sum(y * (column @ a[:1, None]) - jnp.exp(column @ a[:1, None])),
    ],
)
def test_column_against_vector_raises_and_names_the_array(log_likelihood):
    with pytest.raises(ValueError, match=r"shape \(6, 1\), made from data\['column'\].* 6 x 6 terms"):
        check_broadcasting(build_model(log_likelihood, column=Y[::-1, None], y=Y))


@pytest.mark.parametrize(
    "log_likelihood",
    [
        lambda a, column, y: dist.MultivariateNormal(
            0, jnp.exp(-((a[0] * (column - column.T)) ** 2))
        ).log_prob(y),
        lambda a, column, y: jax.nn.logsumexp(norm.logpdf(column, a[0] * y), 1).sum(),
        lambda a, column, y: jnp.abs(y[:, None] - a[0] * column.ravel()).sum(),
        lambda a, column, y: norm.logpdf(np.eye(6), a[0] * column + y).sum(),
        lambda a, column, y: norm.logpdf(column, a).sum(),
    ],
)
def test_deliberate_pairs_are_allowed(log_likelihood):
    assert check_broadcasting(build_model(log_likelihood, column=Y[::-1, None], y=Y)) is None


def test_evidence_rejects_invalid_indices_and_broadcasts():
    key, model = jax.random.key(0), build_model(INDEXING["gather"], group=GROUPS + 1)
    with pytest.raises(ValueError, match="index out of range"):
        bj.evidence(key, model)
    with pytest.raises(ValueError, match="6 x 6 terms"):
        bj.evidence(key, build_model(lambda a, y: norm.logpdf(y, a[GROUPS]).sum(), y=Y[:, None]))
