"""Making a listing's requests side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..._types import T


class ListingThreads:
    """A fixed number of threads for nested loops. A loop's caller works too, so none is starved."""

    def __init__(self, count: int) -> None:
        self._count, self._is_closed = count, False
        self._pool = ThreadPoolExecutor(count, "liveloader-listing")

    def map(self, work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Return each item's result. After an error begin no more, and raise the first."""
        numbers, results, errors = iter(range(len(items))), dict[int, T](), dict[int, Exception]()

        def run() -> None:
            while not (errors or self._is_closed) and (number := next(numbers, None)) is not None:
                try:
                    results[number] = work(items[number])
                except Exception as error:
                    errors[number] = error

        helpers = [self._pool.submit(run) for _ in range(min(self._count, len(items)) - 1)]
        run()
        for helper in [helper for helper in helpers if not helper.cancel()]:
            helper.result()
        if errors:
            raise errors[min(errors)]
        return [results[number] for number in range(len(items))]

    def close(self) -> None:
        self._is_closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
