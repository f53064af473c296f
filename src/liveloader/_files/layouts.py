"""Folders whose files are not simply one data set: tables with a log, and several splits."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .._formats.readers import format_of
from .partitions import is_partition
from .places.base import Listing

_TABLES = (
    # its name, its log's folder, an ending of some name in that, and how to list its files
    ("a Delta", "_delta_log/", "", "deltalake.DeltaTable(path).file_uris()"),
    ("a Hudi", ".hoodie/", "", "the base files of Hudi's get_file_slices()"),
    (
        "an Iceberg",
        "metadata/",
        ".metadata.json",
        "[task.file.file_path for task in table.scan().plan_files()] in PyIceberg",
    ),
)
_SPLIT = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?|(dev)|(eval))(?![a-z])"
)
_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}")


def refuse_tables(place: Listing, names: Sequence[str]) -> None:
    """Raise if any of these files belongs to a table whose log says which files count."""
    top = place.base
    # The first part of a name may be a host or a bucket, above which there is nothing.
    while "/" in top.rpartition("://")[2].lstrip("/") and _may_lie_in_a_table(place.leaf(top)):
        top = top.rpartition("/")[0]
    folders = set()
    for name in names:
        if format_of(place.leaf(name)) in ("parquet", None):
            while len(name) > len(top) and (name := name.rpartition("/")[0]) not in folders:
                folders.add(name)
    for folder in sorted(folders):
        for table, log, ending, listing in _TABLES:
            if any(name.endswith(ending) for name in place.names_in(f"{folder}/{log[:-1]}")):
                raise ValueError(
                    f"{place.shown} holds files of {table} table. Those include rows that were "
                    f"deleted or rewritten, and only its {log} says which. Pass a list of "
                    f"its current files, such as {listing}. If it marks deleted rows within "
                    "files, export it to plain Parquet instead."
                )


def _may_lie_in_a_table(folder_name: str) -> bool:
    return is_partition(folder_name) or folder_name == "data" or folder_name.isdecimal()


def splits_in(place: Listing, names: Sequence[str]) -> list[str]:
    """Return a file of each split, such as train and test, if these files are of several."""
    # Hugging Face's `save_to_disk` gives each split a folder, under any name.
    is_saved = f"{place.base}/dataset_dict.json" in place.contained
    examples: dict[object, str] = {}
    for relative in sorted(map(place.relative, names)):
        parts = relative.lower().split("/")
        if split := (parts[0] if is_saved and len(parts) > 1 else _split_of(parts)):
            examples.setdefault(split, relative)
    return list(examples.values()) if len(examples) > 1 else []


def _split_of(parts: Sequence[str]) -> str | None:
    for part in parts:
        # A folder such as `split=train` is a column, and `train_test_split` is no one split.
        words = {"".join(groups) for groups in _SPLIT.findall(part)}
        if len(words) == 1 and not is_partition(part):
            return words.pop()
    shard = _SHARD.match(parts[-1])
    return shard[1] if shard else None
