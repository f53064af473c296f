"""The private names of `torch.utils.data`: workers, collation, pinning, samplers and loaders."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils import data

from .._util.patching import Replacement
from .versions import private, require

if TYPE_CHECKING:
    BaseIterator = data.dataloader._BaseDataLoaderIter
else:
    _UNSEEN = "Trainers may not recognise the loader's iterators, and leave their workers running."
    BaseIterator = private(
        "torch", data, "dataloader._BaseDataLoaderIter", object, otherwise=_UNSEEN
    )


def check_worker_info() -> None:
    """Raise if `get_worker_info()` cannot be made to work, without which streams would repeat."""
    names = "_utils.worker._worker_info", "_utils.worker.WorkerInfo"
    require("torch", data, *names, otherwise="Worker processes cannot start: pass num_workers=0.")


def set_worker_info(**fields: Any) -> None:
    """Set what `get_worker_info()` returns in this process, which without `fields` is None."""
    data._utils.worker._worker_info = data._utils.worker.WorkerInfo(**fields) if fields else None


def collate_functions() -> dict[Any, Any] | None:
    """Return the table by which `default_collate` handles each type, or None with a warning."""
    plain = "Samples are collated by torch, and copied once more on their way from a worker."
    table: dict[Any, Any] | None = private(
        "torch", data, "_utils.collate.default_collate_fn_map", otherwise=plain
    )
    return table


def collate_with(samples: Any, functions: dict[Any, Any]) -> Any:
    """Collate by an altered copy of `collate_functions()`, which guards this module too."""
    return data._utils.collate.collate(samples, collate_fn_map=functions)


def is_builtin_collation(function: object) -> bool:
    """Return whether a collate function is torch's own, or our workers' equivalent of one."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith((data.default_collate.__module__, "liveloader."))


def pin_function() -> Callable[[Any, str], Any] | None:
    """Return torch's function that pins any batch for a type of device, or None with a warning."""
    plain = "pin_memory=True pins nothing."
    return private("torch", data, "_utils.pin_memory.pin_memory", otherwise=plain)  # type: ignore[no-any-return]


def given_length(sampler: Any) -> int | None:
    """Return the `num_samples` that a random sampler was given, or failing that its length."""
    plain = "A RandomSampler runs as any other sampler does, so seed= gives another order."
    length: int | None = private("torch", sampler, "_num_samples", 0, otherwise=plain)
    return len(sampler) if length == 0 else length


def is_stream_sampler(sampler: object) -> bool:
    """Return whether this is the endless sampler that torch gives an iterable dataset."""
    return type(sampler).__name__ == "_InfiniteConstantSampler"


def sampling_of(loader: Any) -> tuple[bool, Any]:
    """Return whether a loader collates batches, and what it iterates over for their keys."""
    is_batched = getattr(loader, "_auto_collation", loader.batch_sampler is not None)
    keys = getattr(loader, "_index_sampler", loader.batch_sampler if is_batched else loader.sampler)
    return is_batched, keys


def reported_length(loader: Any) -> int | None:
    """Return the length that an iterable dataset last gave to `len(loader)`, if it was asked."""
    return getattr(loader, "_IterableDataset_len_called", None)


def is_frozen(loader: data.DataLoader[Any]) -> bool:
    """Say whether torch's constructor has ended, unless a subclass has reopened the loader."""
    return bool(vars(loader).get("_DataLoader__initialized", True))


ITERATOR_INTERNALS = frozenset(
    """
    _SingleProcessDataLoaderIter _MultiProcessingDataLoaderIter _BaseDataLoaderIter _base_seed
    _data_queue _dataset_fetcher _get_data _index_queues _next_data _next_index _pin_memory_thread
    _process_data _rcvd_idx _sampler_iter _send_idx _task_info _tasks_outstanding _try_get_data
    _try_put_index _worker_loop _worker_queue_idx_cycle _worker_result_queue _workers_done_event
    _workers_status
    """.split()  # noqa: SIM905
)
"""The names of torch's iterators, and of those of their parts that our iterator lacks."""


def constructor_hooks(after: Callable[[Any], None]) -> list[Replacement]:
    """Return the replacements by which torch's `DataLoader.__init__` ends with `after(loader)`."""

    def hook(name: str) -> Replacement:
        construct = vars(data.DataLoader)[name]

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            after(self)

        return Replacement.of(data.DataLoader, name, __init__)

    # While Lightning has a wrapper in place, it keeps the constructor to put back under this name.
    return [hook(name) for name in ("__init__", "__old__init__") if name in vars(data.DataLoader)]


def iterator_hooks(before: Callable[[Any], None]) -> list[Replacement]:
    """Return the replacements by which each of torch's iterators begins with `before(loader)`."""
    construct: Any = BaseIterator.__init__

    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        before(loader)
        construct(self, loader, *args, **kwargs)

    is_known = construct is not object.__init__
    return [Replacement.of(BaseIterator, "__init__", __init__)] if is_known else []
