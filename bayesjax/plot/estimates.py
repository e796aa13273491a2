"""Diagnostic figures for one estimate."""

import jax
import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.draws import Draws
from bayesjax.core.evidence import Evidence, LogRatios
from bayesjax.core.given_draws import read_points
from bayesjax.core.model import Model
from bayesjax.core.proposal import Proposal, check_proposal
from bayesjax.estimators.evidence_builder import constrain_chains
from bayesjax.numerics.types import PyTree
from bayesjax.plot.axes import Axes, format_label, prepare_axes

_BIN_COUNT = 50


def running_estimate(result: Evidence, ax: Axes | None = None, label: str | None = None) -> Axes:
    """log Z from the first n draws of the last iteration, beside the result and two standard errors.

    The curve converges if the weights have finite variance. Recurring jumps indicate infinite variance.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> bj.plot.running_estimate(bj.evidence(jax.random.key(0), model)).get_ylabel()
        'log Z'
    """
    sign, terms = _get_log_weights(result)
    counts = np.arange(1, len(terms) + 1)
    log_estimates = sign * (
        np.logaddexp.accumulate(np.nan_to_num(terms, nan=-np.inf, neginf=-np.inf)) - np.log(counts)
    )
    ax, start = prepare_axes(ax, xlabel="draws", ylabel="log Z", xscale="log"), len(terms) // 64
    (line,) = ax.plot(
        counts[start:], log_estimates[start:], label=format_label(label or result.method), linewidth=1.2
    )
    if result.reliable:
        limits = result.log_z + 2 * result.stderr * np.array([-1, 1])
        ax.axhspan(*limits, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.legend(frameon=False)
    return ax


def weights(result: Evidence, ax: Axes | None = None) -> Axes:
    """A histogram of the last iteration's weights divided by their mean, with counts on a log scale.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> bj.plot.weights(bj.evidence(jax.random.key(0), model)).get_xlabel()
        'weight / mean weight'
    """
    _, log_weights = _get_log_weights(result)
    relative_weights = np.exp(log_weights[log_weights < np.inf] - np.max(log_weights[log_weights < np.inf]))
    relative_weights /= relative_weights.mean()
    ess = len(relative_weights) / np.mean(relative_weights**2)
    title = f"{result.method}: {len(relative_weights)} draws, ESS {ess:.0f}"
    ax = prepare_axes(ax, xlabel="weight / mean weight", ylabel="draws", title=title)
    ax.hist(relative_weights, _BIN_COUNT, range=(0, 1.02 * relative_weights.max()), log=True)
    ax.axvline(1, color="0.3", linestyle=":")
    return ax


def overlap(result: Evidence, ax: Axes | None = None) -> Axes:
    """A bridge's log ratios at the proposal's draws and at the posterior's. The two should overlap at log Z.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> draws = np.random.default_rng(0).normal(size=(4, 500, 2))
        >>> len(bj.plot.overlap(bj.bridge_sampling(jax.random.key(0), model, draws)).get_legend().texts)
        3
    """
    ratios = _get_log_ratios(result)
    if ratios.proposal is None or ratios.posterior is None:
        raise ValueError(f"result must come from bj.bridge_sampling; got method={result.method!r}")
    samples = {f"{name} draws": values[np.isfinite(values)] for name, values in ratios._asdict().items()}
    ax = _draw_histograms(
        prepare_axes(ax, xlabel="log p(y, θ) - log q(θ)", ylabel="fraction of draws"), samples
    )
    ax.axvline(result.raw_log_z, color="0.3", linestyle=":", label="log Z")
    ax.legend(frameon=False)
    return ax


def proposal(
    key: Array, model: Model, fit: Proposal, draws: object, *entries: str, ax: Axes | None = None
) -> Axes:
    """A proposal's draws over the posterior's: histograms of one entry, or a scatter of two.

    Args:
        key: A PRNG key.
        model: The model.
        fit: The proposal.
        draws: Posterior draws, as for `evidence`, or a result that holds them.
        *entries: One or two names such as "tau" or "beta[0]". By default, the first two.
        ax: The axes.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> key, fit = jax.random.key(0), bj.variational.Gaussian(np.zeros(2), np.ones(2))
        >>> bj.plot.proposal(key, model, fit, bj.evidence(key, model)).get_xlabel()
        'position[0]'
    """
    fit = check_proposal(fit, model.dim, "fit")
    values = _collect_samples(key, model, fit, getattr(draws, "draws", draws))
    samples = {name: Draws(params, labels=model.labels).columns() for name, params in values.items()}
    entry_names = list(samples["posterior"])
    entries = entries or tuple(entry_names[:2])
    if len(entries) > 2 or not set(entries) <= set(entry_names):
        raise ValueError(f"entries must be one or two of {entry_names[:20]}; got {list(entries)}")
    if len(entries) == 1:
        ax = prepare_axes(ax, xlabel=format_label(entries[0]), ylabel="fraction of draws")
        _draw_histograms(ax, {name: columns[entries[0]] for name, columns in samples.items()})
    else:
        ax = prepare_axes(ax, 4.2, xlabel=format_label(entries[0]), ylabel=format_label(entries[1]))
        for name, columns in samples.items():
            step = -(-len(columns[entries[0]]) // 1000)
            ax.scatter(
                *(columns[entry][::step] for entry in entries), s=7, alpha=0.45, linewidths=0, label=name
            )
    ax.legend(frameon=False, markerscale=2.5)
    return ax


@entry_point
def _collect_samples(key: Array, model: Model, fit: Proposal, draws: object) -> dict[str, PyTree]:
    points = read_points(model, draws)
    samples = {"proposal": fit.sample(key, len(points)), "posterior": points}
    constrained = {source: jax.device_get(constrain_chains(model, x[None])) for source, x in samples.items()}
    return {source: {name: params[name] for name in model.params} for source, params in constrained.items()}


def _get_log_ratios(result: object) -> LogRatios:
    if not isinstance(result, Evidence) or result.log_ratios is None:
        raise ValueError(
            "result must be one Evidence with weights: from importance, reciprocal or bridge sampling, "
            "outside jit"
        )
    return result.log_ratios


def _get_log_weights(result: Evidence) -> tuple[int, np.ndarray]:
    """Return a sign and log weights whose mean weight estimates ``Z ** sign``."""
    ratios = _get_log_ratios(result)
    return (
        (-1, -np.asarray(ratios.posterior)) if ratios.proposal is None else (1, np.asarray(ratios.proposal))
    )


def _draw_histograms(ax: Axes, samples: dict[str, np.ndarray]) -> Axes:
    limits = np.array([np.quantile(values, [0.005, 0.995]) for values in samples.values()])
    edges = np.histogram_bin_edges([limits.min(), limits.max()], _BIN_COUNT)
    for name, values in samples.items():
        ax.stairs(np.histogram(values, edges)[0] / len(values), edges, fill=True, alpha=0.5, label=name)
    ax.ticklabel_format(axis="x", useOffset=False)
    return ax
