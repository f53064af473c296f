"""The columns that folders name in Hive's layout, such as `year=2024/month=5/part-0.parquet`."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Sequence

from .._formats.source import folded
from .file import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def is_partition(folder_name: str) -> bool:
    return folder_name.find("=") > 0


def keys_in(folders: Sequence[str]) -> dict[str, str | None]:
    """Return the columns that these nested folders name. Of two alike, the inner one counts."""
    found = {}
    for name in filter(is_partition, folders):
        key, value = map(urllib.parse.unquote, name.split("=", 1))
        found[key.strip()] = None if value == _NULL else value
    return found


def with_partitions(files: Sequence[File], folders: Sequence[Sequence[str]]) -> list[File]:
    """Give each file all columns that any file's `folders` name, each in one type throughout.

    A column is of integers only if that loses no spelling, so `007` makes it text.
    """
    spellings: dict[str, str] = {}
    found = [
        {spellings.setdefault(folded(key), key): value for key, value in keys_in(own).items()}
        for own in folders
    ]
    if not spellings:
        raise ValueError(
            f'partitioning="hive" makes columns of folders named like year=2024, but no file lies '
            f"in one, such as {files[0].path}. Leave the option out."
        )
    columns: dict[str, list[int | str | None]] = {}
    for key in spellings.values():
        values = [own.get(key) for own in found]
        is_integer = all(map(_is_integer, set(values)))
        columns[key] = [
            value if value is None or not is_integer else int(value) for value in values
        ]
    return [
        file._replace(partition=tuple((key, values[number]) for key, values in columns.items()))
        for number, file in enumerate(files)
    ]


def _is_integer(value: str | None) -> bool:
    return value is None or (bool(_INTEGER.fullmatch(value)) and -(2**63) <= int(value) < 2**63)
