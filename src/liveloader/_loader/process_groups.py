"""The processes that share a loader's plan, and the collectives among them."""

from __future__ import annotations

import pickle
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from typing import Any

import torch
import torch.distributed as dist

from .._compat.torch_core import default_store


@dataclass(frozen=True)
class Group:
    """A process group as its global ranks. Unlike torch's, it can be copied and pickled."""

    ranks: tuple[int, ...]
    handle: Any = field(default=None, repr=False, compare=False)
    """The `ProcessGroup` itself, which a pickled copy lacks."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self.ranks,)

    def own_rank(self) -> int:
        if dist.get_rank() not in self.ranks:
            raise RuntimeError(
                f"This loader was made for the ranks {list(self.ranks)}, and this process is rank "
                f"{dist.get_rank()}. Assign this process's own group to loader.distributed."
            )
        return self.ranks.index(dist.get_rank())


def whole_world() -> Group:
    return Group(tuple(range(dist.get_world_size())), dist.group.WORLD)


def as_group(given: Any) -> Group | None:
    """Return the `Group` for a `ProcessGroup` or a `DeviceMesh`, and None for anything else."""
    if isinstance(given, Group):
        return given
    if not dist.is_available():
        return None
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(given, DeviceMesh):
        if given.ndim != 1:
            raise ValueError(
                f"distributed= takes a DeviceMesh of one dimension, but this has {given.ndim}, "
                f'named {given.mesh_dim_names}. Pass the data-parallel one, as in mesh["dp"].'
            )
        is_member = given.get_coordinate() is not None
        given = given.get_group() if is_member else dist.GroupMember.NON_GROUP_MEMBER
    if type(given) is int and given == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            "distributed= was given a group that this process is not in. Pass each process its own."
        )
    if not isinstance(given, dist.ProcessGroup):
        return None
    return Group(tuple(dist.get_process_group_ranks(given)), given)


class _Connections:
    """This process's store and gloo groups, which last as long as the default process group."""

    def __init__(self, store: Any) -> None:
        self._store: Any = dist.PrefixStore("liveloader", store)  # type: ignore[attr-defined]
        self._lock = threading.Lock()
        self._gloo: dict[Group, Any] = {}
        self._seeds_asked: Counter[str] = Counter()
        # After wait() returns, a thread of gloo's may still need the GIL to free the tensors, and
        # it aborts the process if Python is finalizing by then. Dropping a group joins its threads.
        Finalize(self, self._gloo.clear, exitpriority=0)

    def _connect(self, group: Group) -> Any:
        # Not by new_group: that needs every rank of the job, or else renumbers the later groups of
        # its members only. Counting arrivals avoids the keys of an earlier run on this store.
        name, size = f"{hash(group.ranks)}", len(group.ranks)
        run = (self._store.add(f"{name}/arrivals", 1) - 1) // size
        timeout = max(self._store.timeout, dist.constants.default_pg_timeout)
        store = dist.PrefixStore(f"{name}/{run}", self._store)  # type: ignore[attr-defined]
        return dist.ProcessGroupGloo(store, group.own_rank(), size, timeout)

    def all_gather(self, group: Group, value: Any) -> list[Any]:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        with self._lock:
            if (gloo := self._gloo.get(group)) is None:
                gloo = self._gloo[Group(group.ranks)] = self._connect(group)
            sizes = [int(n) for n in self._gather(gloo, torch.tensor([len(data)], device="cpu"))]
            padded = self._gather(gloo, torch.nn.functional.pad(data, (0, max(sizes) - len(data))))
        return [pickle.loads(row[:n].numpy().data) for row, n in zip(padded, sizes, strict=True)]

    def _gather(self, gloo: Any, own: torch.Tensor) -> list[torch.Tensor]:
        gathered = [own.new_empty(own.shape) for _ in range(gloo.size())]
        gloo.allgather([gathered], [own]).wait()
        return gathered

    def first_seed(self, name: str, proposal: int) -> int:
        self._seeds_asked[name] += 1
        key = f"seeds/{name}/{self._seeds_asked[name]}"
        return int(self._store.compare_set(key, "", str(proposal)))


_connections: weakref.WeakKeyDictionary[Any, _Connections] = weakref.WeakKeyDictionary()


def _connected() -> _Connections | None:
    """Return this process's connections, or None if the job has no store or no gloo."""
    world = dist.group.WORLD
    if dist.get_backend() in ("mpi", "fake") or not dist.is_gloo_available():
        return None
    if world not in _connections and (store := default_store()) is not None:
        _connections.setdefault(world, _Connections(store))
    return _connections.get(world)


def all_gather(group: Group, value: Any) -> list[Any]:
    """Return every rank's `value`, gathered over liveloader's own gloo connections.

    On the user's group, NCCL would use the calling thread's current device, and a call from a
    background thread could be paired with one of training's collectives.
    """
    if (connections := _connected()) is not None:
        return connections.all_gather(group, value)
    if group.handle is None:
        raise RuntimeError(
            "This copy of the loader has lost its process group, and cannot connect without it. "
            "Assign the group to loader.distributed."
        )
    dist.all_gather_object(gathered := [None] * len(group.ranks), value, group.handle)
    return gathered


def seed_across_groups(name: str, proposal: int) -> int:
    """Return the first proposal that any process made in its n-th call with this `name`.

    It waits for nobody, since the ranks outside a group may have no loader.
    """
    if (connections := _connected()) is None:
        raise ValueError(
            f"On the {dist.get_backend()} backend, process groups cannot share a seed, so the "
            "ranks of a model replica would get different batches. Pass the same seed= on all."
        )
    return connections.first_seed(name, proposal)
