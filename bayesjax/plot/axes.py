"""The axes and labels of a figure."""

from typing import Any

from bayesjax.core.extras import import_optional

type Axes = Any
"""The axes of matplotlib, which is an optional dependency."""


def prepare_axes(ax: Axes | None, height: float = 3.4, **labels: str) -> Axes:
    """Return `ax`, or new axes if it is None, with `labels` set."""
    if ax is None:
        _, ax = import_optional("matplotlib.pyplot").subplots(figsize=(6.4, height), layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    ax.set(**labels)
    return ax


def format_label(name: object) -> str:
    """Return `name` as text, escaped so that matplotlib parses no mathtext in it."""
    text = (", ".join(map(str, name)) or "(none)") if isinstance(name, tuple) else str(name)
    return text.replace("$", r"\$")
