"""The record that tells the loader how to run one class of transform."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .dense.ops import Op
from .ragged.ops import RaggedOp

DenseRule: TypeAlias = Callable[[Any, Any], tuple[list[Op], Any]]


class TransformSpec(NamedTuple):
    """What is known of a class of transform: a rule for each executor that can run it.

    Rules are called with a step of that class and its input, or an example of that. Except for
    `exact`, they raise `Unrecognised` for what they cannot do. The step then runs as written.
    """

    dense: DenseRule | None = None
    """The rule that gives index maps or conversions, and an example of the output."""
    erase: DenseRule | None = None
    """The rule that gives an `EraseOp`, which runs on whole batches only."""
    ragged: Callable[[Any, Any], RaggedOp] | None = None
    """The rule that gives an op on 8-bit images of any size."""
    exact: Callable[[Any, Any], Any] | None = None
    """The rule that does to one of Pillow's images just what the step would, or returns None."""
    only_moves: Callable[[Any], bool] | None = None
    """A test of whether the step moves the pixels of a tensor exactly as those of an image."""
    deterministic: bool = False
    """Whether the output depends only on the input and the parameters, and so may be cached."""
    converts: bool = False
    """Whether the transform only changes an image's type or maps each value, and moves no pixel."""
    retypes: bool = False
    """Whether such a conversion leaves bytes as they are."""
