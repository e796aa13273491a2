"""Figures of a posterior over models, and of its predictions."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from bayesjax.comparison import averaging
from bayesjax.comparison.hyperparameters import Sensitivity
from bayesjax.comparison.jumps import Jumps
from bayesjax.comparison.prediction import Predictive
from bayesjax.comparison.stacking import Stacking
from bayesjax.core.display import MAX_ROWS
from bayesjax.core.inputs import as_floats
from bayesjax.plot.axes import Axes, format_label, prepare_axes
lazy from bayesjax.models.selection.result import Selection

# The log Bayes factor at which each category starts.
_EVIDENCE_CATEGORIES = {0: "no preference", 1: "positive", 3: "strong", 5: "very strong"}


def probabilities(source: object, ax: Axes | None = None) -> Axes:
    """Bars of the 20 most probable models, with two standard errors. `source` is any result over models.

    Examples:
        >>> a, b = bj.Evidence.of(-10.0, 0.03, 0, "given"), bj.Evidence.of(-12.0, 0.04, 0, "given")
        >>> ax = bj.plot.probabilities(bj.compare({"a": a, "b": b}))
        >>> [round(float(bar.get_width()), 2) for bar in ax.patches]
        [0.88, 0.12]
    """
    values, errors = averaging.probabilities(source), getattr(source, "stderr", None)
    names: Sequence[Hashable] = sorted(values, key=values.__getitem__, reverse=True)[:MAX_ROWS]
    if all(isinstance(name, int) for name in names):
        names = sorted(name for name in names if isinstance(name, int) and values[name] >= 5e-4)
    bar_errors = [errors[name] if isinstance(errors, dict) else 0 for name in names]
    label = "stacking weight" if isinstance(source, Stacking) else "posterior probability"
    return _draw_bars(ax, names, [values[name] for name in names], bar_errors, label)


def inclusion(selection: Selection, ax: Axes | None = None) -> Axes:
    """Bars of the 20 largest inclusion probabilities, with two standard errors.

    Examples:
        >>> model = bj.regression("log(y) ~ Po1 + Time", bj.datasets.load("uscrime"))
        >>> bj.plot.inclusion(model.select(jax.random.key(0))).get_yticklabels()[0].get_text()
        'Po1'
    """
    values = selection.inclusion_probability
    if np.isnan(values).any():
        raise ValueError(f"selection is not reliable: {selection.status.advice}")
    order = np.argsort(-values, kind="stable")[:MAX_ROWS]
    names = [selection.names[index] for index in order]
    ax = _draw_bars(ax, names, values[order], selection.stderr[order], "inclusion probability")
    ax.axvline(0.5, color="0.3", linestyle=":")
    return ax


def model_trace(jumps: Jumps, ax: Axes | None = None, num_chains: int = 3) -> Axes:
    """The model index of each of the first `num_chains` chains, by draw.

    `reversible_jump` makes its chains visit all models about equally, so this shows mixing, not probability.

    Examples:
        >>> events = np.r_[np.linspace(0.1, 5, 8), np.linspace(5, 9.9, 80)]
        >>> result = bj.change_points.poisson(jax.random.key(0), events, (0, 10), tol=0.02)
        >>> len(bj.plot.model_trace(result).lines)
        3
    """
    index = np.asarray(jumps.index)[:num_chains]
    ax = prepare_axes(ax, xlabel="draw", ylabel="model")
    for chain_index, chain in enumerate(index):
        shift = 0.1 * (chain_index - (len(index) - 1) / 2)
        ax.plot(chain + shift, drawstyle="steps-mid", linewidth=0.8, alpha=0.8, label=f"chain {chain_index}")
    visited = np.arange(index.min(), index.max() + 1)[:: 1 + int(np.ptp(index)) // 12]
    ax.set_yticks(visited, [format_label(jumps.names[position]) for position in visited])
    ax.legend(frameon=False, ncols=len(index), loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def sensitivity(result: Sensitivity, ax: Axes | None = None, xlabel: str = "setting") -> Axes:
    """The log Bayes factor against one hyperparameter, with two standard errors and the scale of evidence.

    Examples:
        >>> from bayesjax.comparison.hyperparameters import Sensitivity
        >>> result = Sensitivity(np.arange(3.0), np.arange(3.0), np.full(3, 0.01), np.ones(3), np.zeros(3))
        >>> bj.plot.sensitivity(result).get_ylabel()
        'log Bayes factor'
    """
    varying_settings = [leaf for leaf in jax.tree.leaves(result.settings) if np.ptp(leaf, axis=0).any()]
    if len(varying_settings) != 1 or np.ndim(varying_settings[0]) != 1:
        raise ValueError("result.settings must vary in exactly one scalar; otherwise use result.to_frame()")
    order = np.argsort(varying_settings[0])
    x, y, error = varying_settings[0][order], result.log_bayes_factor[order], 2 * result.stderr[order]
    xscale = "log" if 0 < 20 * x[0] < x[-1] else "linear"
    ax = prepare_axes(ax, xlabel=format_label(xlabel), ylabel="log Bayes factor", xscale=xscale)
    ax.errorbar(x, y, error, marker="o", markersize=4)
    low, high = ax.get_ylim()
    style = {"transform": ax.get_yaxis_transform(), "ha": "right", "color": "0.4", "size": 8}
    for level, category in _EVIDENCE_CATEGORIES.items():
        for threshold in {level, -level}:
            if low < threshold < high and high - low < 25:
                ax.axhline(threshold, color="0.6", linewidth=0.7, linestyle=":" if level else "-")
                alignment = "bottom" if threshold >= 0 else "top"
                ax.text(1, threshold, category + " against" * (threshold < 0), va=alignment, **style)
    return ax


def predictive_bands(
    prediction: Predictive, x: ArrayLike, ax: Axes | None = None, levels: Sequence[float] = (0.5, 0.9)
) -> Axes:
    """The predictive mean and central intervals against `x`; for classes, the probability of each.

    Examples:
        >>> model, new = bj.regression("y ~ Po1", bj.datasets.load("uscrime")), {"Po1": [50, 100, 150]}
        >>> len(bj.plot.predictive_bands(model.predict(jax.random.key(0), new), new["Po1"]).collections)
        2
    """
    name, x = getattr(x, "name", None) or "x", as_floats(x, "x")
    if x.ndim != 1 or x.shape != prediction.draws.shape[1:]:
        raise ValueError(
            f"x must have one value for each prediction, shape {prediction.draws.shape[1:]}; got {x.shape}"
        )
    order = np.argsort(x)
    ax = prepare_axes(
        ax, xlabel=format_label(name), ylabel="probability" if prediction.levels else "prediction"
    )
    if prediction.levels:
        for level, values in prediction.chances.items():
            ax.plot(x[order], values[order], label=format_label(level))
    else:
        (line,) = ax.plot(x[order], prediction.mean[order], label="mean")
        for rank, level in enumerate(sorted(levels)):
            lower, upper = prediction.interval(level)
            style = {"color": line.get_color(), "alpha": 0.3 / (1 + rank), "linewidth": 0}
            ax.fill_between(x[order], lower[order], upper[order], label=f"{level:.0%} interval", **style)
    ax.legend(frameon=False)
    return ax


def _draw_bars(ax: Axes, names: Sequence[Hashable], values: ArrayLike, errors: ArrayLike, label: str) -> Axes:
    ax, rows = prepare_axes(ax, 0.9 + 0.3 * len(names), xlabel=label), np.arange(len(names))
    bars = ax.barh(rows, values, 0.7, xerr=2 * np.asarray(errors, float), error_kw={"linewidth": 1})
    ax.bar_label(bars, [f"{value:.3f}" for value in np.asarray(values)], padding=3, size=8)
    ax.set_yticks(rows, [format_label(name) for name in names])
    ax.set(xlim=(0, 1.12), ylim=(len(names) - 0.4, -0.6))
    return ax
