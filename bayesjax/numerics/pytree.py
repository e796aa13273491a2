"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, dataclass_transform

import jax

# A field specifier is assigned to attributes of every type.
type FieldSpecifier = Any


def static(default: object = dataclasses.MISSING) -> FieldSpecifier:
    """Mark a field as part of the structure rather than a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def frozen[Class: type](cls: Class) -> Class:
    """Make a class a frozen dataclass and register it with JAX."""
    has_custom_repr = hasattr(cls, "_repr_html_")
    jax.tree_util.register_dataclass(
        dataclasses.dataclass(frozen=True, eq=False, repr=not has_custom_repr)(cls)
    )
    return cls
