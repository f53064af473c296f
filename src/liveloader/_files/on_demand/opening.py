"""Checking `cache_size=` and `index=`, and making the table or the index that they ask for."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..._formats.source import Parsing
from ..._util.sizes import parse_size
from .. import remote
from ..file import File
from ..finding import find_files
from ..windows import TokenWindows
from .folder import FOLDER, UNLIMITED_FOLDER
from .index_files import REMEDY, scans_in
from .settings import UNLIMITED, FetchSettings
from .table import OnDemandTable


def fetch_settings(
    cache_size: Any,
    cache_dir: str,
    parsing: Parsing,
    format_name: str | None,
    max_bytes: int | None,
    storage_options: Mapping[str, Any],
) -> FetchSettings:
    if sys.platform == "win32":
        raise NotImplementedError("cache_size= and index= need Linux or macOS")
    if (limit := UNLIMITED if cache_size is None else parse_size(cache_size)) is None:
        raise ValueError(
            f'cache_size should be bytes or a text such as "20GB", but got {cache_size!r}'
        )
    name = FOLDER if limit < UNLIMITED else UNLIMITED_FOLDER
    path = os.path.join(os.path.realpath(os.path.expanduser(cache_dir)), name)
    return FetchSettings(path, limit, parsing, format_name, max_bytes, storage_options)


def open_table(
    files: Sequence[File], settings: FetchSettings, index: Any, windows: TokenWindows | None
) -> OnDemandTable:
    indexed = None
    if index is not None:
        file, text = _find_index(index, settings.storage_options), io.BytesIO()
        remote.fetch(file, None, text, settings.storage_options)
        indexed = scans_in(text.getvalue(), file.path, files, settings)
    return OnDemandTable(files, settings, indexed, windows)


def _find_index(index: Any, storage_options: Mapping[str, Any]) -> File:
    if not isinstance(index, str | os.PathLike):
        raise TypeError(f"index should be the path or URL of an index file, but got {index!r}")
    try:
        found = find_files(index, lambda name: False, storage_options)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"index= names no file ({error}). Write one: {REMEDY}") from None
    if len(found) > 1:
        raise ValueError(f"index= should name one file, but it matches {len(found):,}")
    return found[0]
