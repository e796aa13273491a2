import jax
import numpy as np
import pytest

import bayesjax as bj


def make_evidence(log_z, stderr=0.01, status=bj.Status.OK, **fields):
    return bj.Evidence.of(log_z, stderr, status, "given", **fields)


def test_compare_computes_bayes_factors_and_probabilities_under_prior():
    table = bj.compare(
        {"z": make_evidence(-1e5, 0.03), "a": make_evidence(-1e5 - np.log(3), 0.04)}, prior={"a": 6, "z": 1}
    )
    factor = table.log_bayes_factor("z", "a")
    assert (factor.value, factor.stderr) == pytest.approx((np.log(3), 0.05))
    assert table.bayes_factor("z", "a").value == pytest.approx(3)
    assert table.log_bayes_factor("a", "a").stderr == 0
    assert table.probability == pytest.approx({"z": 1 / 3, "a": 2 / 3})
    assert [line.split()[0] for line in str(table).splitlines()] == ["model", "a", "z", "There"]


def test_probability_stderr_matches_simulation():
    log_z, stderr = np.array([0.0, -0.5, -2.0]), np.array([0.01, 0.03, 0.02])
    table = bj.compare({name: make_evidence(*pair) for name, *pair in zip("abc", log_z, stderr, strict=True)})
    weights = np.exp(np.random.default_rng(0).normal(log_z, stderr, (100_000, 3)))
    simulated = (weights / weights.sum(1, keepdims=True)).std(0)
    np.testing.assert_allclose(list(table.stderr.values()), simulated, rtol=4 / np.sqrt(200_000))


def test_compare_under_vmap_returns_nan_only_for_failed_element():
    def compute_probability(log_z, status):
        return bj.compare({"a": make_evidence(log_z, status=status), "b": make_evidence(0.0)}).probability[
            "a"
        ]

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_probability)))(
        np.zeros(2), np.array([0, 5])
    )
    np.testing.assert_allclose([values, gradients], [[0.5, np.nan], [0.25, np.nan]], rtol=1e-6)


@pytest.mark.parametrize(
    ("other", "prior", "message"),
    [
        (make_evidence(0.0, status=bj.Status.POOR_OVERLAP), None, "'b'.*not reliable.*overlap"),
        (make_evidence(np.nan), None, "'b'.*NAN_DENSITY"),
        (make_evidence(0.0, improper=("sigma",)), None, "improper.*sigma"),
        (-3.0, None, "'b'.*must be an Evidence"),
        (make_evidence(0.0), {"a": 1, "c": 1}, "prior must name"),
        (make_evidence(0.0), [1, -1], "prior must be"),
        (make_evidence(0.0), [1], "prior must have"),
    ],
)
def test_compare_rejects_invalid_input(other, prior, message):
    with pytest.raises(ValueError, match=message):
        bj.compare({"a": make_evidence(0.0), "b": other}, prior)


def test_compare_rejects_improper_priors_of_different_sizes():
    two, three = (make_evidence(0.0, improper=("beta",), improper_sizes=(size,)) for size in (2, 3))
    assert bj.compare({"a": two, "b": two}).probability["a"] == 0.5
    with pytest.raises(ValueError, match=r"'beta' \(size 2\).*'beta' \(size 3\)"):
        bj.compare({"a": two, "b": three})


def test_strength_returns_one_label_for_each_data_set():
    table = bj.compare({"a": make_evidence(np.array([0.5, -9.0, np.nan])), "b": make_evidence(0.0)})
    expected = ["weak evidence for 'a' over 'b'", "very strong evidence for 'b' over 'a'", "unknown"]
    assert table.strength("a", "b").tolist() == expected
