"""The classes that torch's loaders are given when they become live."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, NoReturn

from torch.utils import data

from .._loader import frameworks
from .._loader.batch_info import BatchInfo
from .._loader.control import LoaderControl
from .._loader.loader import DataLoader
from .._loader.options import Options

_PARAMETERS = inspect.signature(DataLoader.__init__).parameters
_DEFAULTS = {name: _PARAMETERS[name].default for name in Options._fields}


class _OptionView:
    """Reads an option that is set, unless the program has an attribute of the same name.

    So none is in `vars(loader)`, which some libraries pass back to torch's constructor, and a
    program that asks whether its loader has a `device` is told so only if it has.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, loader: Any, kind: type) -> Any:
        if loader is None:
            return self
        if (control := LoaderControl(loader)).has_begun:
            value = getattr(control.options, self._name)
            if value != _DEFAULTS[self._name]:
                return value
        raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")


class InstalledLoader(DataLoader[Any]):
    """A live loader that was made as torch's, by a program that need not know the difference."""

    _written_as: type[Any] = data.DataLoader

    @property
    def timeout(self) -> float:
        # A framework that reads it to rebuild the loader gets a live one, and needs no warning.
        return frameworks.on_reading_timeout(self, vars(self)["timeout"], stays_live=True)

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        vars(self)["timeout"] = seconds

    def state_dict(self, after: BatchInfo | None = None, edits: bool = True) -> dict[str, Any]:
        """Return the state as any live loader does, but of the newest iterator if there are two.

        Trainers ask for it unbidden, and the program may still hold an iterator from a peek.
        """
        if after is None:
            frameworks.warn_if_superseded(self, "state_dict")
            return LoaderControl(self).latest_state(edits=edits)
        return super().state_dict(after, edits)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A class that was made at run time cannot be pickled by its name.
        kind = type(self)
        recipe = kind._written_as if kind is _made.get(kind._written_as) else kind
        return _blank, (recipe,), self.__getstate__()


for _name in Options._fields:
    setattr(InstalledLoader, _name, _OptionView(_name))


def _absent(loader: object) -> NoReturn:
    raise AttributeError("The loader inside Accelerate's has no state. Call upgrade() on that one.")


def _stand_in(written_as: type[Any]) -> Any:
    """Return a constructor by which `type(loader)(...)` is a call of the class as written."""

    @functools.wraps(written_as.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kind = type(self)
        if vars(kind).get("_written_as") is written_as:  # unless the program has derived from it
            object.__setattr__(self, "__class__", written_as)
        written_as.__init__(self, *args, **kwargs)
        if not LoaderControl(self).has_begun:  # such as after uninstall()
            make_live(self, kind, {})

    return __init__


class TorchsLoader(InstalledLoader):
    """The live form of torch's `DataLoader` itself."""

    _written_as = data.DataLoader
    __init__ = _stand_in(data.DataLoader)


class AccelerateBaseLoader(TorchsLoader):
    """The loader inside Accelerate's wrapper, which takes over every attribute that it has.

    It hides those with which the wrapper would save a state at each batch, or unpickle wrongly.
    """

    _written_as = data.DataLoader
    state_dict = load_state_dict = property(_absent)

    def put_back(self, info: BatchInfo | None = None) -> NoReturn:
        raise ValueError(
            "Accelerate's loader reads one batch ahead, so put_back would lose your batch and "
            "repeat the next. Iterate over liveloader.upgrade(loader), and call it on that."
        )

    @property
    def __setstate__(self) -> Any:
        return _absent(self) if "dataset" in vars(self) else super().__setstate__


TorchsLoader.__name__ = AccelerateBaseLoader.__name__ = data.DataLoader.__name__
_made: dict[type, type[Any]] = {data.DataLoader: TorchsLoader}


def live_class(kind: type[Any]) -> type[Any]:
    """Return a subclass of `kind` with the same name, in which `super()` leads to our engine."""
    if kind not in _made:
        members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
        members.update(_written_as=kind, __init__=_stand_in(kind))
        bases = kind, InstalledLoader
        _made[kind] = types.new_class(kind.__name__, bases, {}, lambda body: body.update(members))
    return _made[kind]


def _blank(kind: type[Any]) -> Any:
    return object.__new__(kind if issubclass(kind, InstalledLoader) else live_class(kind))


def make_live(loader: Any, kind: type[Any], options: dict[str, Any]) -> None:
    """Give torch's loader a live class and a session. If that raises, it is left as it was."""
    written_as, attributes = type(loader), dict(vars(loader))
    object.__setattr__(loader, "__class__", kind)
    try:
        LoaderControl(loader).begin(**{**_DEFAULTS, **options})
    except BaseException:
        object.__setattr__(loader, "__class__", written_as)
        vars(loader).clear()
        vars(loader).update(attributes)
        raise
