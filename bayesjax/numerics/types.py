"""Types of values that are NumPy's outside a trace and JAX's inside one."""

from typing import Any

import jax
import numpy as np

type NumericArray = np.ndarray | jax.Array
type Real = float | np.floating | NumericArray
type Integer = int | np.integer | NumericArray
# Not `bool`, on which `~` is integer negation.
type Boolean = np.bool_ | NumericArray
type PyTree = Any
