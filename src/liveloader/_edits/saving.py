"""The conversion of edits to and from a saved state. docs/randomness.md describes the format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .column import boxed
from .leaves import KINDS, Leaf
from .schema import CONTAINERS, Branch, Schema, leaves_of
from .store import LAYERS, Contents, Edits, Place


def save_edits(edits: Edits) -> list[dict[str, Any]]:
    """Return the edits as plain containers, with arrays that the caller turns into tensors."""
    return [
        {
            "layer": place.layer,
            "field": place.field,
            "schema": None if place.schema is None else _describe(place.schema),
            "indices": torch.from_numpy(indices),
            "leaves": [leaf.tolist() if leaf.dtype == object else leaf for leaf in leaves],
        }
        for place, indices, leaves in edits.contents()
    ]


def load_edits(saved: Any, dataset_schema: Callable[[int, bool, Any], Schema]) -> Contents:
    """Check and return saved edits. Subclasses come from the dataset, so a state runs no code."""
    contents: Contents = []
    for column in saved:
        layer, field, indices = column["layer"], column["field"], column["indices"].numpy()
        if layer not in LAYERS or indices.dtype != np.int64 or indices.ndim != 1:
            raise ValueError("a column of edits is malformed")
        if indices.min() < 0:
            raise ValueError("an edited index is out of range")
        schema = None
        if layer != "exclusion":
            if (schema := _schema(column["schema"])) is None:
                schema = dataset_schema(int(indices[0]), layer == "before", field)
                schema = _as_saved(schema, column["schema"])
            if _describe(schema) != column["schema"]:
                raise ValueError("its edits are of other types than this dataset's samples")
        leaves = [boxed(leaf) if isinstance(leaf, list) else leaf for leaf in column["leaves"]]
        types = [] if schema is None else [leaf.array_type for leaf in leaves_of(schema)]
        for leaf, array_type in zip(leaves, types, strict=True):
            if len(leaf) != len(indices) or leaf.dtype not in (array_type, object):
                raise ValueError("edited values do not match their indices or types")
        contents.append((Place(layer, field, schema), indices, leaves))
    return contents


def _as_saved(schema: Schema, described: dict[str, Any]) -> Schema:
    """Return `schema` as an older state has it, with only the numbers of a slotted subclass."""
    if isinstance(schema, Leaf):
        is_older = schema.kind == "object" and schema.subclass and described["kind"] == "tensor"
        return Leaf("tensor", described["dtype"], schema.subclass) if is_older else schema
    fields = [child for _, child in described.get("fields", ())]
    if len(fields) != len(schema.children):
        return schema
    return schema._replace(children=tuple(map(_as_saved, schema.children, fields)))


def _describe(schema: Schema) -> dict[str, Any]:
    subclass = schema.subclass and schema.subclass.__name__
    if isinstance(schema, Leaf):
        return {"kind": schema.kind, "dtype": schema.dtype, "subclass": subclass}
    fields = [
        [key, _describe(child)] for key, child in zip(schema.keys, schema.children, strict=True)
    ]
    return {"kind": schema.container, "fields": fields, "subclass": subclass}


def _schema(described: dict[str, Any]) -> Schema | None:
    """Return the described schema, or None if it involves a subclass."""
    kind = described["kind"]
    if described["subclass"] is not None:
        return None
    if kind in CONTAINERS:
        children: Any = tuple(_schema(child) for _, child in described["fields"])
        keys = tuple(key for key, _ in described["fields"])
        return None if None in children else Branch(kind, keys, children)
    if kind not in KINDS:
        raise ValueError(f"there is no kind of value {kind!r}")
    return Leaf(kind, described["dtype"])
