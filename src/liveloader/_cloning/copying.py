"""Cloning by copy and patch: a constructor is never called, so its arguments need not be known."""

from __future__ import annotations

import contextlib
import copy
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from .._compat import accelerate
from .._compat.loaders import LIGHTNING_RECORDS, MULTI_EPOCHS, PREFETCH_LOADER, RUNNING_STATE
from .._compat.versions import KNOWN_VERSIONS, can_use, missing_name
from .._loader.control import LoaderControl
from .._loader.loader import DataLoader
from .._plan.sampler_state import SIZE_NAME
from .._tree.resolve import class_names
from .errors import CannotClone, full_name, overriders
from .samplers import Copier, new_sampling, set_budget

Loader = TypeVar("Loader")
TorchLoader = torch.utils.data.DataLoader

TORCH_OPTIONS = tuple(inspect.signature(TorchLoader.__init__).parameters)[1:]
LIVE_OPTIONS = tuple(inspect.signature(DataLoader.__init__).parameters)[1 + len(TORCH_OPTIONS) :]
_SAMPLING = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_NON_SAMPLING = tuple(name for name in TORCH_OPTIONS if name not in _SAMPLING)
_NEED_WORKERS = {
    "prefetch_factor": None,
    "persistent_workers": False,
    "timeout": 0,
    "multiprocessing_context": None,
}

_LIVE_LOADERS = full_name(DataLoader), "liveloader._cloning.prepared.PreparedLoader"
_REFUSED = {
    "opacus.data_loader.DPDataLoader": (
        "its sampling rate is bound into the optimiser and the privacy accountant. "
        "Clone before make_private()."
    ),
    "torch_geometric.loader.temporal_dataloader.TemporalDataLoader": (
        "it keeps its batch size in its own ranges of events. Construct a new one."
    ),
    "torch_geometric.loader.graph_saint.GraphSAINTSampler": (
        "it keeps its batch size, and statistics that follow from it. Construct a new one."
    ),
}

_registered: dict[type, Callable[..., Any]] = {}


def register_loader(cls: type[Loader], fn: Callable[..., Loader]) -> None:
    """Have `clone` call `fn(loader, **changes)` for loaders of this class and its subclasses."""
    if not isinstance(cls, type) or not callable(fn):
        raise TypeError(f"register_loader takes a class and a function, but got {cls!r}, {fn!r}")
    _registered[cls] = fn


def clone(loader: Loader, **changes: Any) -> Loader:
    """Return a copy of a loader, of the same class, with `changes`. The original is untouched.

    `changes` are arguments of torch's `DataLoader`, or also of liveloader's for a live loader, or
    a `BudgetSampler`'s `budget`. The clone begins a new epoch, and has its own copies of the
    sampler, the generators and the edits.

    Raises:
        CannotClone: If the result could not be right. The message gives the remedy.
    """
    for kind in type(loader).__mro__:
        if kind in _registered:
            return _registered[kind](loader, **changes)  # type: ignore[no-any-return]
        if full_name(kind) in _REFUSED:
            raise CannotClone(f"A {kind.__name__} cannot be cloned: {_REFUSED[full_name(kind)]}")
    name = full_name(type(loader))
    if name == PREFETCH_LOADER:
        _check_known(loader, name, "loader")
        return _shallow_copy(loader, loader=clone(loader.loader, **changes))  # type: ignore[attr-defined]
    if name in (accelerate.SHARDED, accelerate.DISPATCHED):
        _check_known(loader, name, "base_dataloader", accelerate.DROP_LAST)
        return _clone_prepared(loader, changes)  # type: ignore[no-any-return]
    known = *RUNNING_STATE, *_LIVE_LOADERS
    unknown = [kind for kind in overriders(loader) if full_name(kind) not in known]
    if unknown or not issubclass(type(loader), TorchLoader):
        why = f"{unknown[0].__name__} iterates in its own way" if unknown else "it is no DataLoader"
        raise CannotClone(
            f"A {type(loader).__name__} cannot be cloned: {why}, so we cannot tell what holds its "
            "state. Say how with liveloader.register_loader(cls, fn), or clone the loader in it."
        )
    return _patched_copy(loader, changes, Copier(loader.dataset))  # type: ignore[attr-defined, no-any-return]


def _check_known(loader: Any, class_name: str, *names: str) -> None:
    """Refuse if a library's loader lacks attributes that we patch, and warn of a new version."""
    package = class_name.partition(".")[0]
    if why := missing_name(package, loader, *names):
        raise CannotClone(
            f"A {type(loader).__name__} cannot be cloned: {why}. Construct a new one, or say how "
            "with liveloader.register_loader(cls, fn)."
        )
    if package in KNOWN_VERSIONS:
        can_use(package, loader, otherwise="A clone may share running state with its original.")


class _LazyIterator:
    """An iterator that makes torch's iterator over a loader at the first `next`."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)  # a cycle would keep its workers alive
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> _LazyIterator:
        return self

    def __next__(self) -> Any:
        if self._iterator is None:
            loader: Any = self._loader()
            self._iterator = TorchLoader.__iter__(loader)
        return next(self._iterator)


def _patched_copy(loader: Any, changes: dict[str, Any], copier: Copier) -> Any:
    is_live = isinstance(loader, DataLoader)
    allowed = (*TORCH_OPTIONS, *LIVE_OPTIONS) if is_live else TORCH_OPTIONS
    if unknown := [name for name in changes if name not in (*allowed, "budget")]:
        hint = " Call upgrade() first." if unknown[0] in LIVE_OPTIONS else ""
        raise TypeError(f"clone() of a {type(loader).__name__} cannot change {unknown[0]}.{hint}")
    _check_own_batching(loader, changes)
    if is_live:
        LoaderControl(loader).update_samplers()

    dataset = changes.get("dataset", loader.dataset)
    if isinstance(dataset, IterableDataset) != isinstance(loader.dataset, IterableDataset):
        raise CannotClone("An iterable dataset and an indexed one cannot swap. Make a new loader.")
    working = _non_sampling_options(loader, changes)
    if "generator" not in changes:
        working["generator"] = copier.generator(loader.generator)
    if "sampler" in changes and changes["sampler"] is None:
        changes = {**changes, "dataset": dataset}
    sampling = new_sampling(loader, changes, working["generator"], copier)
    # torch's own constructor checks the arguments, and fills in what they imply.
    ordering = {name: changes[name] for name in ("shuffle", "sampler") if name in changes}
    begins_batching = sampling.batch_sampler is not None and loader.batch_sampler is None
    if begins_batching and loader.collate_fn is torch.utils.data.default_convert:
        working["collate_fn"] = changes.get("collate_fn")
    model = TorchLoader(
        dataset, None if sampling.batch_sampler is None else 1, **ordering, **working
    )

    twin = object.__new__(type(loader))
    # Lightning's record of the constructor call would bring the old options back.
    attributes = {k: v for k, v in vars(loader).items() if not k.startswith(LIGHTNING_RECORDS)}
    implied = [name for name in vars(model) if name.endswith(_NON_SAMPLING)]
    attributes.update({name: vars(model)[name] for name in implied}, **sampling._asdict())
    if "dataset" in changes:
        attributes["dataset"] = model.dataset
    for name in class_names(loader):
        if name in RUNNING_STATE:
            _check_known(loader, name, *RUNNING_STATE[name])
            attributes.update(RUNNING_STATE[name])
        if name == MULTI_EPOCHS and loader.iterator is not None:
            attributes["iterator"] = _LazyIterator(twin)  # older timm makes it in __init__ only
    vars(twin).update({name: _rebound(v, loader, twin) for name, v in attributes.items()})
    if is_live:
        _start_live_copy(twin, loader, changes)
    if "budget" in changes:
        set_budget(twin, changes)
    _check_own_length(loader, twin)
    return twin


def torch_arguments(loader: Any) -> dict[str, Any]:
    """Return the arguments that make a plain loader with the same samplers and generator."""
    arguments = {name: getattr(loader, name) for name in ("dataset", *_NON_SAMPLING)}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {**arguments, "batch_sampler": loader.batch_sampler}
    # A plain batch sampler has the last word, since its attributes can be assigned.
    holder = loader if loader.batch_sampler is None else loader.batch_sampler
    arguments.update(batch_size=holder.batch_size, drop_last=holder.drop_last)
    if not isinstance(loader.dataset, IterableDataset):
        arguments["sampler"] = holder.sampler
    return arguments


def _non_sampling_options(loader: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that do not concern sampling, reset where they would need workers."""
    options = {name: getattr(loader, name) for name in _NON_SAMPLING}
    if changes.get("num_workers") == 0:
        options.update(_NEED_WORKERS)
    return {**options, **{name: changes[name] for name in _NON_SAMPLING if name in changes}}


def _start_live_copy(twin: Any, loader: Any, changes: dict[str, Any]) -> None:
    same_samples = changes.get("dataset", loader.dataset) is loader.dataset
    options = LoaderControl(loader).options._asdict()
    options["edits"] = copy.deepcopy(options["edits"]) if same_samples else None
    options.update((name, changes[name]) for name in LIVE_OPTIONS if name in changes)
    same_sampler = same_samples and not {"sampler", "batch_sampler", "shuffle"} & set(changes)
    LoaderControl(twin).take_over(loader, weights=same_sampler, **options)


def _is_bound(value: Any, loader: Any) -> bool:
    return value is loader or (isinstance(value, types.MethodType) and value.__self__ is loader)


def _rebound(value: Any, loader: Any, twin: Any) -> Any:
    if not _is_bound(value, loader):
        return value
    return twin if value is loader else types.MethodType(value.__func__, twin)


def _check_own_batching(loader: Any, changes: dict[str, Any]) -> None:
    """Refuse changes that a subclass's own code would undo or contradict."""
    name = type(loader).__name__
    makes_batches = _is_bound(loader.collate_fn, loader)
    for change in ("collate_fn", "dataset"):
        if makes_batches and change in changes:
            raise CannotClone(
                f"{change} cannot be changed, because a {name} makes its batches itself, in its "
                "collate_fn, from data that it holds. Construct a new one."
            )
    for key, value in vars(loader).items() if "batch_size" in changes else ():
        sized = key != "batch_size" and (SIZE_NAME.search(key) or key.endswith("per_batch"))
        if sized and type(value) is int and (makes_batches or value != loader.batch_size):
            raise CannotClone(
                f"A {name} keeps a size of its own, {key}={value}, which would not follow. "
                "Construct a new one, or say how with liveloader.register_loader(cls, fn)."
            )


def _check_own_length(loader: Any, twin: Any) -> None:
    """Refuse a copy whose class worked its length out once, in its constructor."""
    if type(loader).__len__ in (TorchLoader.__len__, DataLoader.__len__):
        return
    with contextlib.suppress(TypeError):
        if TorchLoader.__len__(twin) != TorchLoader.__len__(loader) and len(twin) == len(loader):
            raise CannotClone(
                f"A {type(loader).__name__} has a __len__ of its own, which would not follow. "
                "Construct a new one, or say how with liveloader.register_loader(cls, fn)."
            )


def _shallow_copy(wrapper: Loader, **attributes: Any) -> Loader:
    twin = object.__new__(type(wrapper))
    vars(twin).update(vars(wrapper), **attributes)
    return twin


def _clone_prepared(wrapper: Any, changes: dict[str, Any]) -> Any:
    base = wrapper.base_dataloader
    if type(base.dataset).__name__ == "IterableDatasetShard":
        raise CannotClone(
            "Accelerate's IterableDatasetShard holds the batch size too. Clone before prepare()."
        )
    copier = Copier(base.dataset)
    twin = _shallow_copy(wrapper, base_dataloader=_patched_copy(base, changes, copier))
    vars(twin).update(end_of_dataloader=False, remainder=-1)
    if "drop_last" in changes:
        vars(twin)[accelerate.DROP_LAST] = changes["drop_last"]
    if "synchronized_generator" in vars(twin):
        if twin.synchronized_generator is not None and {"shuffle", "sampler"} & set(changes):
            twin.synchronized_generator = None
        twin.synchronized_generator = copier.generator(twin.synchronized_generator)
    return twin
