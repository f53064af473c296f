"""Choosing the storage of a URL."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .base import Storage
from .file_systems import FsspecStorage
from .web import WebStorage


def storage_of(url: str, options: Mapping[str, Any]) -> Storage:
    """Return a URL's storage. Other threads may use it only if it `is_thread_safe`."""
    return (WebStorage if re.match("https?://", url) else FsspecStorage)(url, options)
