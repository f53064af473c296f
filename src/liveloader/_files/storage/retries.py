"""Trying a request again, and the error after the last attempt."""

from __future__ import annotations

import http
import time
from collections.abc import Callable

from ..._types import T
from ..file import FileChanged
from .secrets import public_url, without_secrets

_RETRY_DELAYS = (0.2, 1.0, 4.0)
"""The seconds to wait before each retry."""
_LONGEST_DELAY = 60
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, TypeError, ValueError)
_KEPT_TYPES = (*_LASTING, TimeoutError, ConnectionError)
_PASSING_STATUSES = (408, 425, 429)


class BadStatus(OSError):
    """A server answered with a status that is no success."""

    def __init__(self, status: int, retry_after: str = "") -> None:
        phrases = {known.value: known.phrase for known in http.HTTPStatus}
        super().__init__(f"the server answered {status} {phrases.get(status, '')}".rstrip())
        self.status, self.retry_after = status, int(retry_after) if retry_after.isdecimal() else 0


def is_passing(status: int) -> bool:
    """Return whether an HTTP status may be another at the next attempt."""
    return status in _PASSING_STATUSES or (status >= 500 and status != 501)


def with_retries(action: Callable[[], T], verb: str, url: str, shown: str = "") -> T:
    """Return `action()`. A lasting failure becomes an error that names `url`, without secrets."""
    delays = list(_RETRY_DELAYS)
    while True:
        try:
            return action()
        except FileChanged as error:
            error.__context__ = None
            raise
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            cause = _true_cause(error)
        status = _status(cause)
        if not delays or (not is_passing(status) if status else isinstance(cause, _LASTING)):
            # Raised outside `except`, so that it is not chained to errors that quote the URL.
            attempts = 1 + len(_RETRY_DELAYS) - len(delays)
            raise _public_error(cause, f"{verb} {shown or public_url(url)}", url, attempts)
        time.sleep(max(delays.pop(0), min(getattr(cause, "retry_after", 0), _LONGEST_DELAY)))


def is_absence(error: BaseException) -> bool:
    """Return whether an error says that a name does not exist."""
    cause = _true_cause(error)
    return isinstance(cause, FileNotFoundError) or _status(cause) in (404, 410)


def _true_cause(error: BaseException) -> BaseException:
    """Look behind the `FileNotFoundError` that fsspec makes of any failure over HTTP."""
    cause = error.__cause__
    is_http = type(cause).__module__.startswith(("aiohttp", "asyncio"))
    is_http |= isinstance(cause, TimeoutError | ConnectionError)
    return cause if cause and is_http and isinstance(error, FileNotFoundError) else error


def _status(error: BaseException) -> int:
    """Return the HTTP status that one of our errors, aiohttp's or Hugging Face's holds, or 0."""
    status = getattr(getattr(error, "response", None), "status_code", getattr(error, "status", 0))
    return status if isinstance(status, int) and status >= 300 else 0


def _public_error(cause: BaseException, task: str, url: str, attempts: int) -> Exception:
    kind = next((kind for kind in _KEPT_TYPES if isinstance(cause, kind)), OSError)
    reason = str(cause) if isinstance(cause, BadStatus) else f"{type(cause).__name__}: {cause}"
    if _status(cause) in (401, 403):
        kind = PermissionError
    elif is_absence(cause):
        kind = FileNotFoundError
    after = f" in {attempts} attempts" * (attempts > 1)
    message = f"Could not {task}{after}: {without_secrets(reason, url)}"
    if kind is PermissionError:
        message += (
            ". Check the credentials in storage_options=, or whether a signed URL has expired."
        )
    return kind(message).with_traceback(cause.__traceback__)
