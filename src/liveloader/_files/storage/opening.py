"""Choosing the storage of a URL."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .base import Storage
from .file_systems import FsspecStorage
from .web import WebStorage

_CACHES = ("simplecache", "filecache", "blockcache")
_LEADING_CACHE = re.compile(f"^({'|'.join(_CACHES)})(://)?::(?=.*://)")


def storage_of(url: str, options: Mapping[str, Any]) -> Storage:
    """Return a URL's storage. Other threads may use it only if it `is_thread_safe`."""
    # A file is copied to our own cache, so one of fsspec's in front of it would hold it twice.
    url = _LEADING_CACHE.sub("", url)
    options = {key: options[key] for key in options if key not in _CACHES or key in url}
    return (WebStorage if re.match("https?://", url) else FsspecStorage)(url, options)
