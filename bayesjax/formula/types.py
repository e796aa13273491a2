"""Names for the roles of untyped values: those of pandas, of formulaic and of the user."""

from collections.abc import Mapping
from typing import Any

# A pandas or polars frame, or a dict of columns.
type FrameLike = object
# A pandas DataFrame, and a Series or an extension array.
type Frame = Any
type Column = Any
# formulaic's objects: a factor of a term, its evaluated values with their metadata, and all the others.
type Factor = Any
type FactorValues = Any
type FormulaicObject = Any
# What formulaic's stateful transforms store.
type TransformState = dict[str, Any]
# A value that the user passes in, or that a formula's code computes.
type UserValue = Any
type Context = Mapping[str, UserValue]
# Arrays by name, with a `Standardizer` as "standardizer" and a NumPyro distribution as "prior_sigma".
type RegressionData = dict[str, Any]
