"""The file that `python -m liveloader index` writes, and that `FileDataset(index=)` reads."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

from ..._compat.frames import warn_caller
from ..._formats.readers import REVISIONS
from ..._formats.source import folded
from ..file import File
from .settings import FetchSettings
from .summaries import Scan

FORMAT, VERSION = "liveloader.index", 1
REMEDY = "python -m liveloader index PATHS -o index.json"


def _parts(file: File) -> list[str]:
    address = file.path.partition("::")[0].partition("?")[0] if file.is_remote else file.path
    parts = address.replace(os.sep, "/").split("/")
    # A link escapes `year=2024` or a space, which a folder or a bucket has as they are.
    return list(map(urllib.parse.unquote, parts)) if parts[0] in ("http:", "https:") else parts


def _place(file: File) -> str:
    return hashlib.sha256(os.fsencode(file.path)).hexdigest()[:12]


def index_text(files: Sequence[File], scans: Sequence[Scan], settings: FetchSettings) -> str:
    """Return an index. It names files from their common folder on, so it serves a copy too."""
    levels = zip(*(_parts(file)[:-1] for file in files), strict=False)
    common = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    records = [
        {
            "name": "/".join(_parts(file)[common:]),
            "size": file.size,
            "versions": {_place(file): file.version},
            "revision": REVISIONS.get(settings.format_of(file), 0),
            **scan.to_json(),
        }
        for file, scan in zip(files, scans, strict=True)
    ]
    head = json.dumps({"format": FORMAT, "version": VERSION, "options": settings.options()})
    return head[:-1] + ', "files": [\n' + ",\n".join(map(json.dumps, records)) + "\n]}\n"


def scans_in(
    text: bytes, where: str, files: Sequence[File], settings: FetchSettings
) -> dict[int, Scan]:
    """Return the scan of each file that an index knows as it is now, and warn of the others."""
    index = _parsed(text, where)
    try:
        records = {record["name"]: record for record in index["files"]}
        options, names = dict(index["options"]), [_name_in(records, file) for file in files]
        scans = {
            number: Scan.from_json(records[name])
            for number, (file, name) in enumerate(zip(files, names, strict=True))
            if name is not None and _is_current(records[name], file, settings)
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"The index {where} is damaged: {cause}. Write it again: {REMEDY}"
        ) from None
    _check_options(options, settings.options(), where)
    if not any(names):
        raise ValueError(
            f"The index {where} is of other files: it does not list {files[0].path}, nor any of "
            f"the rest. Write one for these: {REMEDY}"
        )
    if stale := [file.path for number, file in enumerate(files) if number not in scans]:
        warn_caller(
            f"The index {where} is stale: {len(stale):,} files are new or have changed, such as "
            f"{stale[0]}. They are read now instead. Write it again: {REMEDY}"
        )
    # One index may serve several splits, but the gaps within a series of shards are suspect.
    series = {re.sub(r"\d+", "0", name) for name in names if name}
    if gone := [n for n in sorted(records.keys() - set(names)) if re.sub(r"\d+", "0", n) in series]:
        warn_caller(
            f"The index {where} lists {len(gone):,} files that are not in this dataset, such as "
            f"{gone[0]}. If they are meant to be gone, write it again: {REMEDY}"
        )
    return scans


def _parsed(text: bytes, where: str) -> Mapping[str, Any]:
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"The index {where} is not whole JSON ({error}). Write it again: {REMEDY}"
        ) from None
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise ValueError(f"{where} is not an index of liveloader's. Write one: {REMEDY}")
    if index.get("version") != VERSION:
        raise ValueError(
            f"The index {where} is of format version {index.get('version')!r}, and this release "
            f"reads {VERSION}. Upgrade liveloader, or write it again: {REMEDY}"
        )
    return index


def _name_in(records: Mapping[str, Any], file: File) -> str | None:
    parts = _parts(file)
    return next(
        filter(records.__contains__, ("/".join(parts[n:]) for n in range(len(parts)))), None
    )


def _is_current(record: Mapping[str, Any], file: File, settings: FetchSettings) -> bool:
    """Return whether a record fits. A copy has another version, so only its size can tell."""
    return bool(
        record["size"] == file.size
        and record["versions"].get(_place(file), file.version) == file.version
        and record["revision"] == REVISIONS.get(settings.format_of(file), 0)
    )


def _check_options(indexed: dict[str, Any], given: dict[str, Any], where: str) -> None:
    has, wanted = indexed.get("columns"), given.get("columns")
    if has is None or (wanted and set(map(folded, wanted)) <= set(map(folded, has))):
        indexed["columns"] = wanted
    for name in sorted(indexed.keys() | given.keys()):
        if indexed.get(name) != given.get(name):
            theirs, ours = (
                f"without {name}=" if each.get(name) is None else f"with {name}={each[name]!r}"
                for each in (indexed, given)
            )
            raise ValueError(
                f"The index {where} was written {theirs}, and this dataset is made {ours}. Give "
                "both the same options."
            )
