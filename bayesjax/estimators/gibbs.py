"""Gibbs samplers: their construction from blocks, and posterior draws after a search for modes."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from bayesjax.core.boundary import entry_point
from bayesjax.core.draws import Draws
from bayesjax.core.inputs import check_count, check_key
from bayesjax.core.model import Model, Params
from bayesjax.core.modes import Modes
from bayesjax.core.prior_scan import scan_prior
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.chains import run_chains
from bayesjax.engine.thresholds import MAX_RHAT
from bayesjax.numerics import variates
from bayesjax.numerics.control import call_without_gradient, is_tracing
from bayesjax.numerics.precision import full_precision
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.snapshots import capture
from bayesjax.numerics.types import Boolean, PyTree, Real
from bayesjax.samplers import diagnostics
from bayesjax.samplers.gibbs import GibbsKernel
from bayesjax.samplers.gibbs_blocks import Block, Metropolis
from bayesjax.samplers.gibbs_checks import check_blocks, check_conditionals
from bayesjax.samplers.gibbs_warmup import choose_max_sweeps, run_warmup
from bayesjax.samplers.mode_jumps import ModeJumps
from bayesjax.search.mode_search import find_modes_if_affordable


@frozen
class Gibbs(GibbsKernel):
    """A model with a sweep over blocks of its parameters. Create one with `sampler` or a ready-made function.

    Attributes:
        model: The model, which any other estimator also takes.
        data: The conditionals' second argument: the model's data, or statistics precomputed from it.
        ready_made: Whether the prior and the conditionals are known to be correct, and need no checks.
        jumps: Moves between modes, which `sample` and `chib` add if the posterior has several.

    Examples:
        >>> gibbs = bj.gibbs.probit(np.ones((4, 1)), [0, 1, 1, 1], prior=(0.0, 1.0))
        >>> state, info = jax.jit(gibbs.step)(jax.random.key(1), gibbs.init(jax.random.key(0)))
        >>> state.params["beta"].shape, info.latent["z"].shape
        ((1,), (4,))
    """

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000, num_chains: int = 8) -> Draws:
        """Return `num_draws` draws from each chain, after a warm-up that lasts until the chains converge."""
        check_key(key)
        is_invalid_input = check_conditionals(self)
        sizes = check_count(num_draws, "num_draws", 8), check_count(num_chains, "num_chains", 2)
        gibbs, _ = add_mode_jumps(key, jax.lax.stop_gradient(self))
        return _sample_chains(key, gibbs, is_invalid_input, choose_max_sweeps(self.model) / 4, *sizes)

    def __repr__(self) -> str:
        return f"Gibbs({' | '.join(', '.join(block.names) for block in self.blocks)})"


def sampler(
    model: Model,
    blocks: Sequence[Block | Metropolis],
    *,
    latent: Callable[[Array, Params, PyTree], Params] | None = None,
    start: Callable[[Array, PyTree], Params] | None = None,
    labels: Sequence[str] = (),
) -> Gibbs:
    """A sampler that draws ``z ~ p(z | theta, y)``, then each block given z and the other blocks.

    Args:
        model: The model, with any latent variables integrated out of its likelihood.
        blocks: Results of `block` and `metropolis`, which between them hold each parameter once.
        latent: ``(key, params, data) -> dict``, a joint draw of the latent variables.
        start: ``(key, data) -> params``, a random start. None is uniform on (-2, 2), unconstrained.
        labels: For a mixture, the parameters whose first axis indexes exchangeable components, at most 10.
            The first block must be one of them, with a term of `log_prob` for each component.
            If omitted, `chib` detects them, at the cost of a second run.

    Reference: Tanner and Wong (1987), The calculation of posterior distributions by data augmentation,
    JASA 82.

    Examples:
        >>> import numpyro.distributions as dist
        >>> likelihood = lambda params, y: dist.Poisson(params["rate"]).log_prob(y).sum()
        >>> model = bj.Model.from_priors({"rate": dist.Gamma(2.0, 1.0)}, likelihood, data=[3, 1])
        >>> rate = bj.gibbs.block("rate", lambda state, y: dist.Gamma(2 + y.sum(), 1 + len(y)))
        >>> bj.gibbs.sampler(model, [rate])
        Gibbs(rate)
    """
    if not isinstance(model, Model):
        raise ValueError(f"model must be a bayesjax Model; got {type(model).__name__}")
    for name, function in (("latent", latent), ("start", start)):
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function; got {function!r}")
    labels = (labels,) if isinstance(labels, str) else tuple(labels)
    check_blocks(model, blocks, labels)
    latent, start = (None if function is None else Partial(function) for function in (latent, start))
    return _capture_functions(Gibbs(model, tuple(blocks), model.data, latent, start, labels))


def add_mode_jumps(key: Array, gibbs: Gibbs) -> tuple[Gibbs, Modes | None]:
    """Return the sampler with any jumps that it needs, and the modes if a search ran."""
    model = gibbs.model
    # A ready-made regression with a known variance is log-concave, and labels are summed over instead.
    if gibbs.labels or (gibbs.ready_made and all(support.is_real for support in model.params.values())):
        return gibbs, None
    modes = find_modes_if_affordable(key, model, call_without_gradient(scan_prior, model))
    order = np.r_[*(model.slices[name] for block in gibbs.blocks for name in block.names)]
    return dataclasses.replace(gibbs, jumps=ModeJumps.from_modes(modes, order)), modes


def _capture_functions(gibbs: Gibbs) -> Gibbs:
    """Trace the sampler's functions now, so that they keep the current values of their free variables."""
    key, data = variates.get_example_key(), gibbs.data
    state = {name: jax.ShapeDtypeStruct(s.shape, np.float64) for name, s in gibbs.model.params.items()}
    latent = gibbs.latent and capture(gibbs.latent, key, state, data)
    if latent:
        # The first sweep reports a malformed function.
        with contextlib.suppress(Exception), full_precision(float64=not is_tracing()):
            state |= jax.eval_shape(operator.call, latent, key, state, data)
    blocks = tuple(
        dataclasses.replace(block, conditional=capture(block.conditional, state, data))
        if isinstance(block, Block)
        else block
        for block in gibbs.blocks
    )
    start = gibbs.start and capture(gibbs.start, key, data)
    return dataclasses.replace(gibbs, blocks=blocks, latent=latent, start=start)


@jax.jit(static_argnums=(4, 5))
def _sample_chains(
    key: Array, gibbs: Gibbs, is_invalid_input: Boolean, max_sweeps: Real, num_draws: int, num_chains: int
) -> Draws:
    warmup_key, key = variates.split(key)
    warmup = run_warmup(warmup_key, gibbs, num_chains, max_sweeps)
    _, values = run_chains(key, gibbs.step, warmup.states, num_draws, lambda state, info: state.params)
    points = jax.vmap(jax.vmap(gibbs.position))(values)
    rhat, ess = jnp.max(diagnostics.rhat(points)), jnp.min(diagnostics.effective_sample_size(points))
    status = get_first_failure(
        (is_invalid_input, Status.INVALID_INPUT),
        (~jnp.isfinite(points).all(), Status.NAN_DENSITY),
        (~warmup.has_converged | ~(rhat < MAX_RHAT), Status.NOT_CONVERGED),
    )
    return Draws(values, ess, rhat, exact=np.False_, status=status)
