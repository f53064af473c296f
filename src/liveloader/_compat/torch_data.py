"""The private names of `torch.utils.data`: workers, collation, pinning, samplers and loaders."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils import data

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
