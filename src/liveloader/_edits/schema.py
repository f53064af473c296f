"""The structure of a sample or of one of its fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._types import Array
from .leaves import BATCHES, Leaf

CONTAINERS = {"tuple": tuple, "list": list, "dict": dict}


class Branch(NamedTuple):
    container: str
    keys: tuple[Any, ...]
    children: tuple[Schema, ...]
    subclass: type | None = None

    def build(self, stored: Iterator[Any]) -> Any:
        """Return a new value, made of what a column holds for each leaf."""
        values = [child.build(stored) for child in self.children]
        kind: Any = self.subclass or CONTAINERS[self.container]
        if self.container != "dict":
            return kind(*values) if hasattr(kind, "_fields") else kind(values)
        fields = dict(zip(self.keys, values, strict=True))
        try:
            return kind(fields)
        except TypeError:  # a defaultdict, say
            return fields


Schema: TypeAlias = Leaf | Branch


def schema_of(value: Any, *, is_sample: bool = False) -> Schema:
    """Return a value's schema. A list inside a sample is one leaf, since its length may vary."""
    if isinstance(value, Mapping):
        container, keys = "dict", tuple(value)
    elif isinstance(value, tuple) or (is_sample and _has_fields(value)):
        container, keys = "tuple" if isinstance(value, tuple) else "list", tuple(range(len(value)))
    else:
        return Leaf.of(value)
    subclass = None if type(value) is CONTAINERS[container] else type(value)
    return Branch(container, keys, tuple(schema_of(value[key]) for key in keys), subclass)


def _has_fields(value: Any) -> bool:
    return isinstance(value, list) and Leaf.of(value).kind == "object"


def leaves_of(schema: Schema) -> Iterator[Leaf]:
    if isinstance(schema, Leaf):
        yield schema
    else:
        for child in schema.children:
            yield from leaves_of(child)


def shapes_of(schema: Schema, value: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(schema, Leaf):
        yield schema.shape_of(value)
    else:
        for key, child in zip(schema.keys, schema.children, strict=True):
            yield from shapes_of(child, value[key])


def convert(schema: Schema, values: Any, path: str = "") -> list[Array]:
    """Convert a list of values, or a batch of them, to an array for each leaf."""
    if isinstance(schema, Leaf):
        if isinstance(values, Mapping):
            raise TypeError(f"values{path} should be a batch or a list, but got a dict")
        try:
            return [schema.convert(values)]
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"values{path}: {error}") from None
    if isinstance(values, Mapping):
        parts = _fields(schema, values, path)
    else:
        parts = list(zip(*(_fields(schema, value, path) for value in values), strict=True))
    return [
        array
        for key, child, part in zip(schema.keys, schema.children, parts, strict=True)
        for array in convert(child, part, f"{path}[{key!r}]")
    ]


def check_count(values: Any, count: int, path: str = "") -> None:
    """Raise unless `values` is a list or a batch of `count` values, or a dict of such."""
    if type(values) not in BATCHES and isinstance(values, Mapping):
        for key, part in values.items():
            check_count(part, count, f"{path}[{key!r}]")
        return
    batch = isinstance(values, BATCHES) and values.ndim > 0
    if not batch and (not isinstance(values, Sequence) or isinstance(values, str | bytes)):
        raise TypeError(
            f"values{path} should be a batch or a list, with a value for each of the {count} "
            f"indices, but got a {type(values).__name__}"
        )
    if (given := values.shape[0] if batch else len(values)) != count:
        hint = " Whole samples come as a list: list(zip(x, y))." if type(values) is tuple else ""
        raise ValueError(f"got {count} indices but {given} values{path}.{hint}")


def _fields(schema: Branch, value: Any, path: str) -> list[Any]:
    if schema.container == "dict":
        fits = isinstance(value, Mapping) and set(value) == set(schema.keys)
    else:
        fits = isinstance(value, tuple | list) and len(value) == len(schema.keys)
    if not fits:
        raise TypeError(
            f"values{path}: the dataset gives a {schema.container} with the fields "
            f"{list(schema.keys)}, but got {_describe(value)}. To replace one field, pass field=."
        )
    return [value[key] for key in schema.keys]


def _describe(value: Any) -> str:
    if isinstance(value, Mapping | tuple | list):
        fields = list(value) if isinstance(value, Mapping) else list(range(len(value)))
        return f"a {type(value).__name__} with {fields[:20]}"
    return f"a {type(value).__name__}"


class Template(NamedTuple):
    """The schema and shapes that the dataset gave for one field of one sample."""

    schema: Schema
    shapes: list[tuple[int, ...]]

    @classmethod
    def of(cls, sample: Any, field: Any) -> Template:
        value = sample if field is None else sample[field]
        schema = schema_of(value, is_sample=field is None)
        return cls(schema, list(shapes_of(schema, value)))

    def odd_shapes(self, arrays: Sequence[Array]) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        """Yield the leaf, row and shape of each converted value that has an unexpected shape."""
        leaves = zip(leaves_of(self.schema), arrays, self.shapes, strict=True)
        for number, (leaf, array, wanted) in enumerate(leaves):
            if array.dtype != object and array.shape[1:] != wanted:
                yield from ((number, row, array.shape[1:]) for row in range(len(array)))
            elif array.dtype == object and leaf.has_shape:
                yield from ((number, r, a.shape) for r, a in enumerate(array) if a.shape != wanted)
