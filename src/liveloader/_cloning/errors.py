"""`CannotClone`, and the tests of a loader's class that decide whether it is raised."""


class CannotClone(ValueError):
    """The error for a loader that cannot be copied faithfully. It names the cause and a remedy."""


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def overriders(loader: object) -> list[type]:
    """Return the classes of a loader that define how it iterates."""
    names = ("__iter__", "_get_iterator")
    return [kind for kind in type(loader).__mro__ if any(name in vars(kind) for name in names)]
