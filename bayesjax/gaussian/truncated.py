"""Draws from a Gaussian truncated to a box."""

import dataclasses

import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.draws import Draws
from bayesjax.core.inputs import check_count, check_key
from bayesjax.core.labeled_inputs import get_shared_labels
from bayesjax.core.labels import Labels
from bayesjax.core.status import Status, get_first_failure
from bayesjax.gaussian.box import COV_AXES, Box, UserArray, build_box
from bayesjax.gaussian.chain import sample_by_chains
from bayesjax.gaussian.fallback import detach
from bayesjax.gaussian.sequential import build_twisted_sampler
from bayesjax.gaussian.tilting import fit_minimax_tilting, sample_by_rejection
from bayesjax.gaussian.weighted import WORK_BUDGET
from bayesjax.numerics.control import get_array_module, is_concrete, run_if
from bayesjax.numerics.sobol import derive_seed
from bayesjax.numerics.types import Boolean

# Below this acceptance rate, method="auto" uses chains, which are then much faster.
_MIN_ACCEPTANCE = 0.005


@entry_point
def sample_truncated(
    key: Array,
    mean: UserArray,
    cov: UserArray,
    lower: UserArray,
    upper: UserArray,
    num_draws: int,
    *,
    method: str = "auto",
) -> Draws:
    """Draws of ``x ~ N(mean, cov)`` given ``lower < x < upper``.

    They are exact and independent, by minimax tilting, where its acceptance allows. Otherwise they come from
    Markov chains that are thinned until nearly independent and checked for convergence.

    Args:
        key: A JAX key.
        mean: A scalar, or a vector of length d.
        cov: A positive definite (d, d) matrix, with d at most 5,000.
        lower: A scalar or vector; None or ``-inf`` means no bound.
        upper: Likewise.
        num_draws: The number of draws.
        method: "auto"; "exact", which accepts a lower acceptance rate and never uses a chain; or "chain".

    Returns:
        `values` has shape ``(num_draws, d)``. `exact` is false for chains, whose diagnostics are `ess`,
        `rhat` and `status`. Labelled arguments are aligned, and the columns follow the first labels
        among `cov`, `mean`, `lower` and `upper`.

    Reference: Botev (2017), The normal law under linear restrictions, JRSS B 79.

    Examples:
        >>> mean = np.array([0, 10, 20])
        >>> draws = bj.gaussian.sample_truncated(jax.random.key(0), mean, np.eye(3), mean - 1, mean + 1, 3)
        >>> draws.values.shape, bool(draws.exact), bool((abs(draws.values - mean) < 1).all())
        ((3, 3), True, True)
    """
    check_key(key)
    num_draws = check_count(num_draws, "num_draws")
    check_sampling_method(method)
    names = get_shared_labels({"cov": cov, "mean": mean, "lower": lower, "upper": upper}, COV_AXES)
    labels = Labels() if names is None else Labels((("x", ("coordinate",)),), (("coordinate", names),))
    box, lower, upper = build_box(mean, cov, lower, upper)
    if is_concrete(lower, upper) and (lower == upper).any():
        raise ValueError(f"lower equals upper at index {np.argmax(lower == upper)}, so the box is empty")
    draws = _sample_box(key, detach(box), num_draws, method)
    xp = get_array_module()
    status = get_first_failure((~xp.all(lower < upper), Status.INVALID_INPUT), (True, draws.status))
    return dataclasses.replace(
        draws, values=xp.clip(draws.values, lower, upper), status=status, labels=labels
    )


def check_sampling_method(method: str) -> None:
    """Raise if `method` is not a sampling method."""
    if method not in ("auto", "exact", "chain"):
        raise ValueError(f"method must be 'auto', 'exact' or 'chain'; got {method!r}")


def wrap_exact_draws(values: Array, exact: Boolean | bool = True) -> Draws:
    """Return independent `Draws`, whose status is `POOR_OVERLAP` unless `exact` is true."""
    xp = get_array_module()
    ess, rhat = xp.asarray(len(values), values.dtype), xp.ones((), values.dtype)
    exact = xp.asarray(exact)
    return Draws(values, ess, rhat, exact=exact, status=get_first_failure((~exact, Status.POOR_OVERLAP)))


def _sample_box(key: Array, box: Box, num_draws: int, method: str) -> Draws:
    def run_chains(_: Draws | None = None) -> Draws:
        return sample_by_chains(derive_seed(key, 1), build_twisted_sampler(box), num_draws)

    if method == "chain":
        return run_chains()
    draws = sample_exactly(key, box, num_draws, allow_low_acceptance=method == "exact")
    return draws if method == "exact" else run_if(~draws.exact, run_chains, draws)


def sample_exactly(key: Array, box: Box, num_draws: int, *, allow_low_acceptance: bool = False) -> Draws:
    """Try minimax tilting; `exact` is false in the result if its acceptance rate is too low."""
    tilting = fit_minimax_tilting(box)
    budget_acceptance = max(num_draws, 1000) * tilting.sampler.cost / WORK_BUDGET
    min_acceptance = (
        max(budget_acceptance / 4, 1e-5) if allow_low_acceptance else max(budget_acceptance, _MIN_ACCEPTANCE)
    )
    return wrap_exact_draws(*sample_by_rejection(key, tilting, num_draws, min(min_acceptance, 0.1)))
