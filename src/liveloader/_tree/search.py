"""Finding the objects that a dataset can call, without running any of its code."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch.utils.data import Dataset

from .._util.values import walk
from .epochs import give_epoch
from .nodes import Concat, Zip
from .resolve import WRAPPERS

_DEPTH = 8
_ITEMS = 32
"""The number of items searched in a list or dict. Longer ones hold data."""
_MAX_OBJECTS = 1000
_LEAVES = (str, bytes, int, float, type, types.ModuleType, types.NoneType)
_RESEEDERS = {"albumentations": "set_random_seed", "monai": "set_random_state"}
_AUGMENTERS = ("torchvision.transforms", "timm.data", "albumentations", "kornia", "monai")
_RANDOM_WORDS = ("Rand", "Jitter", "Aug", "Gauss", "Elastic", "JPEG")
Reference: TypeAlias = tuple[str, Any, Any]
"""A step in an attribute path, as a format and its argument; and the object that it leads to."""


def objects_in(
    dataset: Any, enter: Callable[[Any], list[Any] | None] = lambda _: None
) -> Iterator[Any]:
    """Yield the objects near a dataset, nearest first. `enter` may say what one leads to."""

    def follow(value: Any) -> list[Reference]:
        inner = enter(value)
        return references(value) if inner is None else [("", "", each) for each in inner]

    return (value for _, value in named_objects_in({"": dataset}, follow))


def named_objects_in(
    roots: Mapping[str, Any], follow: Callable[[Any], list[Reference]]
) -> Iterator[tuple[str, Any]]:
    """Yield the objects within a few references of `roots`, nearest first, with their paths."""
    level, seen = list(roots.items()), {id(root): root for root in roots.values()}
    for _ in range(_DEPTH):
        deeper = []
        for path, value in level:
            yield path, value
            if len(seen) > _MAX_OBJECTS:
                continue
            for form, name, inner in follow(value):
                if id(inner) not in seen and not issubclass(type(inner), _LEAVES):
                    seen[id(inner)] = inner
                    deeper.append((path + form.format(name), inner))
        level = deeper


def reseeders_in(dataset: Any) -> list[Callable[[int], Any]]:
    """Return the seeding method of each pipeline that has a generator of its own."""

    def reseeder(value: Any) -> Any:
        name = _RESEEDERS.get(str(type(value).__module__).partition(".")[0], "")
        return getattr(value, name) if hasattr(type(value), name) else None

    found = objects_in(dataset, lambda value: [] if reseeder(value) else None)
    return list(filter(None, map(reseeder, found)))


def random_step_in(dataset: Any) -> str | None:
    """Return the name of a library's random transform that the dataset holds, or None."""
    for value in objects_in(dataset):
        for kind in type(value).__mro__:
            if str(kind.__module__).startswith(_AUGMENTERS) and kind.__name__ != "Randomizable":
                named = any(word in kind.__name__ for word in _RANDOM_WORDS)
                odds = vars(value).get("p", 1) if hasattr(value, "__dict__") else 1
                if named or (isinstance(odds, float) and 0 < odds < 1):
                    return type(value).__name__
    return None


def propagate_set_epoch(datasets: Iterable[Any], epoch: int) -> bool:
    """Call `set_epoch` on these datasets and those inside, and return whether any has it."""
    found = False
    for dataset in with_set_epoch(datasets):
        give_epoch(dataset, epoch)
        found = True
    return found


def with_set_epoch(datasets: Iterable[Any]) -> Iterator[Any]:
    """Yield each dataset with a `set_epoch` method, from these down. States rely on the order."""
    return (d for d in nested_datasets(datasets) if callable(getattr(type(d), "set_epoch", None)))


def nested_datasets(datasets: Iterable[Any]) -> Iterator[Any]:
    """Yield these datasets and all that they hold, each once."""
    # Unknown wrappers are entered too: by the attributes that known ones use, and by type.
    plural = {rule.inner for rule in WRAPPERS.values() if issubclass(rule.kind, (Concat, Zip))}
    singular = {rule.inner for rule in WRAPPERS.values()} - plural

    def inner(dataset: Any) -> Iterator[Any]:
        for name, value in getattr(dataset, "__dict__", {}).items():
            if name in plural and isinstance(value, dict | list | tuple):
                yield from value.values() if isinstance(value, dict) else value
            elif name in singular or isinstance(value, Dataset):
                yield value

    return walk(datasets, inner)


def references(value: Any) -> list[Reference]:
    """List the objects that `value` can call, without running any of its code."""
    kind = type(value)
    if kind in (list, tuple):
        return [("[{}]", place, item) for place, item in enumerate(value[:_ITEMS])]
    if issubclass(kind, dict):
        items = enumerate(itertools.islice(dict.items(value), _ITEMS))
        return [
            ("[{!r}]", key, item) if type(key) in (str, int) else ("[<key {}>]", place, item)
            for place, (key, item) in items
        ]
    if kind is types.FunctionType:
        code = value.__code__
        named = [(".<global {}>", name, value.__globals__.get(name)) for name in code.co_names]
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        return named + [
            (".<closure {}>", name, cell.cell_contents)
            for name, cell in cells
            if cell != types.CellType()
        ]
    try:
        members = list(object.__getattribute__(value, "__dict__").items())
    except AttributeError:
        members = []
    if not str(kind.__module__).startswith(("torch", "numpy", "builtins")):
        members += [
            (name, v) for name, v in vars(kind).items() if name == "__getitem__" or name[0] != "_"
        ]
    return [(".{}", name, member) for name, member in members]
