"""The public `DataLoader`, which checks its arguments and hands a frozen config to its session."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils.data import BatchSampler, Dataset, Sampler

from .._compat import xla
from .._compat.torch_data import is_frozen, reported_length, sampling_of
from .._edits.mixing import as_weights
from .._types import OnError
from .._util.messages import epoch_number
from . import frameworks
from .config import TORCH_ATTRIBUTES, LoaderConfig
from .options import Options, checked

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from .._cache.options import Cache
    from .._edits.store import Edits
    from .._edits.weights import Weights
    from .._negatives.options import Negatives
    from .batch_info import BatchInfo
    from .iterator import LoaderIterator
    from .process_groups import Group
    from .report import Report
    from .session import Session

T_co = TypeVar("T_co", covariant=True)
_TORCH_CONTEXT: property = vars(torch.utils.data.DataLoader)["multiprocessing_context"]
_read_attributes = operator.attrgetter(*TORCH_ATTRIBUTES)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, faster, and open to change while it runs.

    Every argument of torch's class means what it means there. `loader.batch_size` may be assigned
    at any moment, and shows in the very next batch.

    Args:
        seed: Makes the stream a function of this number alone: the same for any worker count,
            batch size and resume point. The training loop's random states are left untouched.
        fuse: False runs the dataset and its transforms exactly as written.
        cache: Keeps the deterministic beginning of the pipeline, such as decoding and `Resize`. A
            size such as "8GB", True for a quarter of the memory, or a `Cache` with a folder.
        negatives: A `Negatives`, to yield `(batch, negatives)`.
        with_info: True adds an `info` to what is yielded, which is a `BatchInfo`.
        pad_last: True gives every batch the same size, by repeating its last row. `info.mask`
            marks the real ones.
        distributed: True shards each step over the ranks of `torch.distributed`, a `ProcessGroup`
            or a `DeviceMesh` of one dimension over its own, and `(rank, world_size)` does so
            without communication. `batch_size` is then per rank.
        on_error: What becomes of a sample that raises: "raise", "skip", which shortens its batch,
            or "substitute", which puts another sample of the epoch in its place.
        max_errors: How many samples an epoch may skip or substitute before it raises.
        label_field: The position or key of a sample's label, where it is not the second of a pair
            or the key "label", "labels" or "target".
        device: Delivers batches on this device. Workers' batches are copied ahead of time.
        edits: Another loader's `edits`, to share them.
    """

    seed: int | None
    fuse: bool
    cache: Cache | None
    negatives: Negatives | None
    with_info: bool
    pad_last: bool
    distributed: bool | tuple[int, int] | Group
    on_error: OnError
    max_errors: int
    label_field: int | str | None
    device: torch.device | None
    edits: Edits
    _owns_options = True  # not inherited: a subclass may use their names for its own ends
    _pads_at_end = False
    _drops_last = False  # drop_last, for the time that set_sampler has a batch_sampler in use
    _data_parallel_rank: tuple[int, int] | None = None  # a trainer's, for distributed=True
    _options: Options
    _session: Session

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        fuse: bool = True,
        cache: Cache | bool | int | str | None = None,
        negatives: Negatives | None = None,
        with_info: bool = False,
        pad_last: bool = False,
        distributed: bool | tuple[int, int] | ProcessGroup | DeviceMesh = False,
        on_error: OnError = "raise",
        max_errors: int = 100,
        label_field: int | str | None = None,
        device: torch.device | str | int | None = None,
        edits: Edits | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self._set_options(
            seed=seed,
            fuse=fuse,
            cache=cache,
            negatives=negatives,
            with_info=with_info,
            pad_last=pad_last,
            distributed=distributed,
            on_error=on_error,
            max_errors=max_errors,
            label_field=label_field,
            device=device,
            edits=edits,
        )
        self._start_afresh(next_epoch=0)

    def _set_options(self, **changes: Any) -> None:
        old = vars(self)["_options"]._asdict() if "_options" in vars(self) else {}
        changes = {name: checked(self, name, value) for name, value in changes.items()}
        vars(self)["_options"] = Options(**{**old, **changes})
        # Trainers rebuild a loader from its __dict__, so an option shows there if its name is free.
        for name, value in changes.items():
            shown = vars(self).get(name, old.get(name)) is old.get(name)
            if shown and not hasattr(type(self), name):
                vars(self)[name] = value

    def _config(self) -> LoaderConfig:
        """Return a frozen copy of the attributes, which is all that the session sees."""
        own = self._options, self._pads_at_end, self._data_parallel_rank
        return LoaderConfig._make((*_read_attributes(self), *sampling_of(self), *own))

    def _start_afresh(
        self, next_epoch: int, weights: Weights | None = None, unsynced: Iterable[bytes] = ()
    ) -> None:
        from .session import Session  # most of the library, which a mere import need not pay for

        vars(self).update(_session=Session(self._config(), next_epoch, weights), _iterator=None)
        self._session.rank_sync.waiting += unsynced
        frameworks.announce(self)

    def _current(self) -> Session:
        """Return the session, having shown it the attributes as they are now."""
        with self._session.lock:
            self._session.configure(self._config())
        return self._session

    def _edit(self, method: str, *arguments: object) -> None:
        # Training may edit at every step. Of all it needs, only these two can change unannounced.
        config = self._session.config
        is_known = self.dataset is config.dataset and self.batch_sampler is config.batch_sampler
        (self._session if is_known else self._current()).edit(method, *arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_session" not in vars(self):
            super().__setattr__(name, value)
        elif name == "batch_size" and is_frozen(self):
            frameworks.warn_if_superseded(self, "batch_size")
            self._resize(value)
        elif name in Options._fields and vars(type(self)).get("_owns_options"):
            self._assign_option(name, checked(self, name, value))
        else:
            super().__setattr__(name, value)
            if name in TORCH_ATTRIBUTES and is_frozen(self):
                self._current()

    def _resize(self, size: Any) -> None:
        BatchSampler([], size, False)  # rejects what torch rejects, in torch's words
        plain = self._current().config.plain_batch_sampler
        if plain is None or not size == plain.batch_size == self.batch_size:
            groups, begins_anew = self._session.resized(size)
            new = {"batch_sampler": groups}
            # As in torch, batch_size stays None beside a batch sampler of the user's.
            if plain is not None or self.batch_size is not None:
                new.update(batch_size=size)
            if plain is not None:
                new.update(sampler=groups.sampler, drop_last=groups.drop_last)
            with self._session.lock:
                if begins_anew:
                    self._begin_pass(new)
                else:
                    vars(self).update(new)
                    self._current()

    def _begin_pass(self, attributes: dict[str, Any]) -> None:
        """Have running epochs go on with the sampler among these attributes, or change nothing."""
        from .set_sampler import switch

        old = {name: vars(self)[name] for name in attributes if name in vars(self)}
        try:
            vars(self).update(attributes)
            switch(self._session, self._config(), attributes)
        except BaseException:
            vars(self).update(old)
            raise

    @property
    def budget(self) -> Any:
        """The most that a batch of a `BudgetSampler` may cost, or None without one.

        It may be assigned at any moment, and shows in the very next batch. Under `distributed=`
        it is per rank, and every rank must assign it at the same step.
        """
        live = self._session.settings.budget if "_session" in vars(self) else None
        return vars(self).get("budget") if live is None else live.sampler.budget

    @budget.setter
    def budget(self, budget: Any) -> None:
        from .budgets import with_budget

        session = self._current() if "_session" in vars(self) else None
        is_ours = session and (session.settings.budget or vars(type(self)).get("_owns_options"))
        if session is None or not is_ours:  # a subclass may use the name for its own ends
            vars(self)["budget"] = budget
            return
        frameworks.warn_if_superseded(self, "budget")
        with session.lock:
            vars(self)["batch_sampler"] = with_budget(session.config, session.settings, budget)
            self._current()

    def _assign_option(self, name: str, value: Any) -> None:
        if value != getattr(self._options, name):
            options = self._options._replace(**{name: value})
            self._session.check_option(name, self._config()._replace(options=options))
            with self._session.lock:
                self._set_options(**{name: value})
                self._current()

    @property
    def _iterator(self) -> Any:
        """The persistent workers, under the name by which code written for torch stops them."""
        own = vars(self).get("_iterator")  # a subclass may keep an iterator under this name
        return self._session.workers.persistent if own is None and "_session" in vars(self) else own

    @_iterator.setter
    def _iterator(self, value: Any) -> None:
        vars(self)["_iterator"] = value
        if value is None and "_session" in vars(self):
            self._session.workers.persistent = None

    @_iterator.deleter
    def _iterator(self) -> None:
        self._iterator = None

    @property
    def timeout(self) -> float:
        return frameworks.on_reading_timeout(self, vars(self)["timeout"])

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        vars(self)["timeout"] = seconds

    @property
    def worker_init_fn(self) -> Any:
        frameworks.on_reading_init(self)
        return vars(self)["worker_init_fn"]

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        vars(self)["worker_init_fn"] = function

    @property
    def multiprocessing_context(self) -> Any:
        frameworks.on_reading_context(self)
        return _TORCH_CONTEXT.__get__(self)

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        _TORCH_CONTEXT.__set__(self, context)

    def __iter__(self) -> LoaderIterator:
        return self._get_iterator()

    def _get_iterator(self, rewound: LoaderIterator | None = None) -> LoaderIterator:
        from .file_refresh import before_epoch

        try:
            if self.num_workers and self._iterator is None:
                self.check_worker_number_rationality()
            return self._current().iterate(reported_length(self), rewound, before_epoch)
        except Exception as error:
            xla.pass_on(error)
            raise

    def __len__(self) -> int:
        """Return the batches delivered this epoch and to come; between epochs, the next one's."""
        from .file_refresh import next_files
        from .length import length

        with next_files(session := self._current()):
            return length(session, super().__len__)

    def put_back(self, info: BatchInfo | None = None) -> None:
        """Have the latest batch's samples come again, in batches of the size that is then set.

        Call it inside the loop, as after running out of memory. Under `distributed=`, every rank
        must call it at the same step. A refusal is a `ValueError`, and changes nothing.

        Args:
            info: The info of a batch of the running epoch, to put back that one and all later
                ones. An iterable dataset can put back only its latest.
        """
        from .put_back import put_back

        frameworks.warn_if_superseded(self, "put_back")
        put_back(self._current(), info)

    def set_sampler(
        self,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        *,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        batch_size: int | None = None,
    ) -> None:
        """Draw from another sampler, from the next batch on and in later epochs.

        A running epoch drops the rest of its old sampler's pass, and goes on with the whole of the
        new one's. Workers, edits and the cache are kept; the weights of `reweight` belong to the
        old sampler, and are not. Under `distributed=`, every rank must call it at the same step.
        A refusal is a `ValueError`, and changes nothing.

        Args:
            sampler: A sampler of single keys, as for the constructor.
            batch_sampler: A sampler of whole batches, in place of the other two arguments.
            batch_size: The batch size to use with `sampler`. By default it stays as it is.
        """
        from .set_sampler import attributes_for

        frameworks.warn_if_superseded(self, "set_sampler")
        session = self._current()
        with session.lock:
            if (plain := session.config.plain_batch_sampler) is not None:
                vars(self)["_drops_last"] = plain.drop_last
            given = sampler, batch_sampler, batch_size
            self._begin_pass(attributes_for(session.config, *given, drop_last=self._drops_last))
            session.descriptions.is_sampler_set = True

    def replace(
        self, indices: Any, values: Any, field: Any = None, *, before_transform: bool | None = None
    ) -> None:
        """Deliver other values for these samples, from the next batch on, until `revert`.

        Args:
            indices: Of this loader's dataset. For a repeated one the last value wins.
            values: A batch or a list, with one value for each index. They are copied.
            field: The position or key of the field to replace. None replaces whole samples.
            before_transform: True takes what `fetch(before_transform=True)` returns, and keeps
                augmenting it: for a dataset of your own, the one image that it opens. False
                delivers the values as given. It must be stated if the dataset is seen to be
                augmented at random.
        """
        self._edit("replace", indices, values, field, before_transform)

    def relabel(self, indices: Any, labels: Any) -> None:
        """Deliver these labels, as given, from the next batch on. One label may serve for all."""
        self._edit("relabel", indices, labels)

    def exclude(self, indices: Any) -> None:
        """Leave these samples out from the next batch on. Batches close up over them."""
        self._edit("exclude", indices)

    def revert(
        self, indices: Any, what: Literal["values", "labels", "exclusion"] | None = None
    ) -> None:
        """Undo the edits of these samples: all of them, or those of one kind."""
        self._edit("revert", indices, what)

    def reweight(self, indices: Any, weights: Any) -> None:
        """Draw these samples with these weights from the next batch on. One may serve for all.

        It needs torch's `WeightedRandomSampler`, whose own `weights` are left as they are.
        """
        frameworks.warn_if_superseded(self, "reweight")
        self._edit("reweight", indices, weights)

    def remix(self, weights: Sequence[float] | torch.Tensor) -> None:
        """Give the sources of a `MixtureSampler` these weights from the next batch on.

        Each source goes on where it stands, and a weight of 0 pauses it. The sampler's own
        `weights` are left as they are. Under `distributed=True`, this waits for `sync()`.
        """
        frameworks.warn_if_superseded(self, "remix")
        self._edit("remix", as_weights(weights))

    def sync(self) -> None:
        """Under `distributed=True`, apply all ranks' edits everywhere, and check that they agree.

        Every rank must call it at the same step. Where two edit one sample, the higher rank wins.
        Otherwise edits apply at once, and this does nothing.
        """
        self._current().sync()

    def fetch(self, indices: Any, before_transform: bool = False, edited: bool = True) -> list[Any]:
        """Return copies of these samples, read in this process and outside the epoch.

        With `before_transform`, return their transform's inputs: for a dataset of your own, the
        one image that each sample opens. With `edited=False`, leave the loader's edits out.
        """
        session = self._current()
        return session.editor.fetch(session.edit_scope, indices, before_transform, edited)

    def refresh(self) -> None:
        """Have a change made directly to the dataset show in the next batch.

        It also lists the files of a `FileDataset` again. New ones join at the next epoch, and
        removed ones leave. If a new file cannot be read, this raises and changes nothing.
        """
        from .file_refresh import refresh

        refresh(self._current())

    def set_epoch(self, epoch: int) -> None:
        """Number the next epoch, and tell the samplers and datasets that have a `set_epoch`."""
        self._current().set_epoch(epoch_number(epoch))

    def state_dict(self, after: BatchInfo | None = None, edits: bool = True) -> dict[str, Any]:
        """Return the loader's place, weights and edits, as tensors and plain containers.

        Args:
            after: The info of the last batch that was really used, where a wrapper reads ahead
                or several iterators are unfinished.
            edits: False leaves the edits out. Loading such a state leaves them as they are.
        """
        from .checkpoint import current_place, save
        from .put_back import place_of

        frameworks.warn_if_superseded(self, "state_dict")
        self._session.rank_sync.warn_if_waiting("in this state")
        session = self._current()
        place = current_place(session) if after is None else place_of(after, session, "after=")[::2]
        return save(session, place, edits)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next `iter()` go on where `state` was saved. Running epochs end.

        Restores the epoch, position, seed, weights and edits, and never the batch size. Edits
        follow the rows of a `FileDataset` whose files have changed. If the state does not fit,
        this raises `ValueError` and changes nothing.
        """
        from .checkpoint import load

        frameworks.warn_if_superseded(self, "load_state_dict")
        self._set_options(seed=load(self._current(), state))
        self._current()

    def report(self) -> Report:
        """Return a report of how each step runs, what was delivered and which samples were bad."""
        return self._current().report()

    def close(self) -> None:
        """End every running epoch, stop all workers and free the buffers.

        Batches already delivered stay valid, and the loader can be iterated again.
        """
        self._session.close()

    def __getstate__(self) -> dict[str, Any]:
        """Return what a copy gets: the options, but no workers and no running epochs."""
        if "_session" not in vars(self):  # a subclass that never called our constructor
            return vars(self)
        return {**vars(self), "_session": self._session.inheritance(), "_iterator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for key in state.keys() & {"_session", "_runtime"}:  # the latter is an older pickle's
            self._start_afresh(*vars(self).pop(key))
