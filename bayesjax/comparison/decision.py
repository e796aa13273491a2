"""Choosing a model, or any action, by its posterior expected loss."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from bayesjax.comparison.averaging import Source, probabilities
from bayesjax.core.inputs import as_floats
from bayesjax.core.labeled_inputs import (
    AxisLabels,
    UserInput,
    align_axis,
    get_axis_labels,
    get_column_names,
    is_frame,
    is_labeled,
    read_column,
    select_columns,
)

_MAX_CHOICE_COUNT = 100
_MIN_LISTED_MASS = 0.99


class Decision(NamedTuple):
    """The best choice, and the posterior expected loss of each."""

    choice: Hashable
    expected_loss: dict[Hashable, float]


def decide(source: Source, loss: UserInput = None) -> Decision:
    """The choice a that minimises ``sum over models m of loss[a, m] P(m | y)``.

    Args:
        source: Source result with model probabilities, or a dict or Series of them.
        loss: The loss of each choice (rows) when each model is true (columns). It is a square matrix in
            the order of ``source.probability``; a frame or a dict of dicts, ``loss[choice][model]``, whose
            choices need not be models; or a function ``(choice, model) -> loss``, whose choices are the 100
            most probable models and, for a selection, those that a local search reaches. None is 0-1 loss,
            which selects the most probable model.

    Reference: Robert (2007), The Bayesian Choice, chapter 7.

    Examples:
        >>> bj.decide({"safe": 0.8, "toxic": 0.2}, loss=[[0, 10], [1, 0]])
        Decision(choice='toxic', expected_loss={'safe': 2.0, 'toxic': 0.8})
    """
    if callable(loss) and hasattr(source, "compute_expected_loss"):
        expected_loss = source.compute_expected_loss(loss)
        return Decision(min(expected_loss, key=expected_loss.__getitem__), expected_loss)
    if is_labeled(source) and (names := get_axis_labels(source, 0)) is not None:
        source = _index_by_label(names, as_floats(source, "source", 1), "source")
    probability = probabilities(source)
    models, weights = list(probability), np.array(list(probability.values()))
    if loss is not None and weights.sum() < _MIN_LISTED_MASS and hasattr(source, "compute_expected_loss"):
        raise ValueError(
            f"a selection lists at most 65,536 models, which hold {weights.sum():.4g} of the probability; "
            "pass loss as a function (choice, model), which counts the others too"
        )
    if weights.sum() > 1 + 1e-6 or (loss is not None and weights.sum() < _MIN_LISTED_MASS):
        raise ValueError(
            f"the probabilities that source lists must sum to 1; they sum to {weights.sum():.6g}"
        )
    choices = models
    if loss is None:
        risks = 1 - weights
    else:
        if callable(loss):
            choices = sorted(models, key=probability.__getitem__, reverse=True)[:_MAX_CHOICE_COUNT]
            matrix = as_floats([[loss(choice, model) for model in models] for choice in choices], "loss")
        else:
            choices, matrix = _read_loss_table(loss, models)
        if matrix.shape != (len(choices), len(models)) or np.isinf(matrix).any():
            raise ValueError(
                f"loss must be a finite matrix of shape {(len(choices), len(models))}, with a row for each "
                f"choice and a column for each model; got shape {matrix.shape}"
            )
        risks = matrix @ weights / weights.sum()
    return Decision(choices[np.argmin(risks)], _index_by_label(choices, risks, "loss"))


def _read_loss_table(loss: UserInput, models: list[Hashable]) -> tuple[list[Hashable], np.ndarray]:
    """Return the choices, and the matrix with its columns in the order of `models`."""
    if isinstance(loss, Mapping):
        rows = [_align_models(row, 0, models, f"loss[{choice!r}]") for choice, row in loss.items()]
        return list(loss), as_floats(rows, "loss")
    if isinstance(loss, list | tuple):
        return models, as_floats(
            [_align_models(row, 0, models, f"loss[{i}]") for i, row in enumerate(loss)], "loss"
        )
    choices, columns = get_axis_labels(loss, 0), get_column_names(loss)
    if choices is None and columns is not None and list(columns) != models:
        # A polars frame has no index, so the one column that is not a model's name labels the rows.
        if not is_frame(loss) or len(extra := [name for name in columns if name not in models]) != 1:
            raise ValueError(
                f"loss has no row labels, so its columns must be the models {models} in that order; or add "
                "one column that names the choices"
            )
        choices, loss = read_column(loss[extra[0]]).tolist(), select_columns(loss, models, "loss")
    return models if choices is None else list(choices), _align_models(loss, 1, models, "loss")


def _align_models(value: UserInput, axis: int, models: list[Hashable], name: str) -> np.ndarray:
    labels = get_axis_labels(value, axis)
    if labels is not None and (len(labels) != len(models) or set(labels) != set(models)):
        raise ValueError(f"{name} must name exactly the models {models}; it names {list(labels)}")
    return as_floats(align_axis(value, axis, models, name, "source"), name)


def _index_by_label(labels: AxisLabels, values: np.ndarray, name: str) -> dict[Hashable, float]:
    if len(table := dict(zip(labels, values.tolist(), strict=True))) < len(values):
        raise ValueError(f"{name} has repeated row labels: {list(labels)}")
    return table
