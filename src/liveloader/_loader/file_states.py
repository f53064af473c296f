"""The files that a state names, and fitting it to a dataset whose files are others."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._compat.frames import warn_caller
from .._engine.base import Progress
from .._files.file_list import FileList, common_folder
from .._files.numbering import DatasetPart, Numbering, Renumbering
from .._types import Integers
from .._util.messages import name_keys
from .file_change import CannotFollow, FileChange, NewFiles
from .file_samplers import FileSampler
from .plain_values import checksum
from .session import Session

_MID_EPOCH = "it was saved in the middle of an epoch"


def save_files(session: Session, progress: Progress | None) -> tuple[dict[str, Any] | None, int]:
    """Return a state's "files", and their checksum. `progress` is its unfinished epoch, if any."""
    watch = session.files
    if (numbering := watch.look(session.config, again=progress is None)) is None:
        return None, 0
    began = None if progress is None else progress.files
    of_epoch = began if began is not None and began.successor is not None else numbering
    (listed, first), (epoch, second) = _packed(numbering), _packed(of_epoch)
    changing = progress is None and watch.is_changing
    files = {"listed": listed, "epoch": None if of_epoch is numbering else epoch}
    total = checksum([first, None if of_epoch is numbering else second, changing])
    return {**files, "changing": changing}, total


def checksum_of_files(files: Mapping[str, Any]) -> int:
    epoch = None if files["epoch"] is None else checksum(files["epoch"])
    return checksum([checksum(files["listed"]), epoch, files["changing"]])


def _packed(numbering: Numbering) -> tuple[torch.Tensor, int]:
    """Return the compressed names and row counts, cached since Accelerate asks at each batch."""
    if numbering.saved is None:
        folders = iter(_folders([files for part in numbering.parts for files in part.files]))
        parts = [
            {
                "length": part.length,
                "direct": part.is_direct,
                "selection": part.selection,
                "files": [
                    {"names": f.names, "rows": f.rows, "shown": f.shown, "folder": next(folders)}
                    for f in part.files
                ],
            }
            for part in numbering.parts
        ]
        data = zlib.compress(json.dumps(parts, separators=(",", ":")).encode())
        packed = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
        numbering.saved = packed, checksum(packed)
    return numbering.saved  # type: ignore[no-any-return]


def _folders(lists: Sequence[FileList]) -> list[int]:
    """Return a checksum of where each dataset lies among the others, since names may repeat."""
    roots = [min(files.roots.values()) for files in lists]
    cut = len(common_folder(roots))
    return [zlib.crc32(ascii(root[cut:]).encode()) for root in roots]


def _unpacked(packed: torch.Tensor) -> list[dict[str, Any]]:
    try:
        return json.loads(zlib.decompress(packed.numpy().tobytes()))  # type: ignore[no-any-return]
    except zlib.error as error:
        raise ValueError(f"its list of files is malformed: {error}") from None


class FileFit:
    """The relation of a state's indices to those of the loader, while the state is loaded."""

    def __init__(self, session: Session) -> None:
        self._for_session = session
        self.differs = False
        """Whether the state was saved over other files. Their lengths have then been checked."""
        self._file_change: FileChange | None = None
        self._renumbering: Renumbering | None = None
        self._differences = ""
        self._dropped: dict[str, None] = {}
        self._has_other_subset = False

    @property
    def is_sampler_following(self) -> bool:
        """Whether the sampler holds nothing that it does not take from the dataset."""
        config, tree = self._for_session.config, self._for_session.files.tree
        return tree is not None and FileSampler(config, tree).follows_rows

    def indices(self, saved: Integers) -> Integers:
        """Return the loader's indices of these rows, or `GONE`. Raise if nobody can tell."""
        if self._renumbering is None:
            return saved
        gone, differing = self._renumbering.lost(saved)
        if paths := [path for _, path, _ in differing if path]:
            raise ValueError(
                f"it has edits or weights for rows of {name_keys(paths)}, which now have other row "
                "counts. Restore those files, or leave them out of the dataset"
            )
        if differing:
            raise ValueError(
                "it has edits or weights for the samples of a Subset, a PackedDataset or another "
                f"wrapper, which cannot follow their rows: {self._differences}. Load it over the "
                "files that it had"
            )
        self._dropped.update((path, None) for _, path, _ in gone)
        return self._renumbering(saved)

    def commit(self) -> None:
        if self._has_other_subset:  # no error, since ranks may each have theirs and load one state
            warn_caller(
                "The state was saved over a Subset of other rows than this loader's, so its "
                "position and any edits now apply to other rows. If the Subset should be the same, "
                "give random_split a seeded generator, or save the indices."
            )
        if self._dropped:
            warn_caller(
                f"The state has edits or weights for {name_keys(list(self._dropped))}, which are "
                "not among the dataset's files. They are dropped."
            )
        if self._file_change is not None:
            self._file_change.commit()
            self._for_session.files.has_asked = True

    @contextlib.contextmanager
    def trial(self, files: Mapping[str, Any] | None, *, in_epoch: bool) -> Iterator[None]:
        """Arrange the dataset as the state needs it, and undo that unless it is committed."""
        with contextlib.ExitStack() as stack:
            own = self._for_session.files.look(self._for_session.config)
            if files is not None and own is not None:
                is_same = files["epoch"] is None and torch.equal(files["listed"], _packed(own)[0])
                if not is_same or self._for_session.files.is_changing:
                    self._fit_files(stack, files, own, in_epoch)
            yield

    def _fit_files(
        self, stack: contextlib.ExitStack, files: Mapping[str, Any], own: Numbering, in_epoch: bool
    ) -> None:
        watch, listed = self._for_session.files, _unpacked(files["listed"])
        assert watch.tree is not None
        later = {id(d): d._next_file_set.listed for d in watch.changeable if d._next_file_set}
        there = watch.tree.parts(later)
        if not _has_same_parts(listed, there):
            _check_rewrapped(listed, own.parts)
            return
        saved = _located(listed, there)
        epoch = saved if files["epoch"] is None else _located(_unpacked(files["epoch"]), there)
        self.differs, self._differences = True, _describe_differences(epoch.parts, there)
        unknown = [n for n, pair in enumerate(zip(saved.parts, there)) if not _is_known(*pair)]  # noqa: B905
        self._has_other_subset = any(map(_is_other_subset, saved.parts, there))
        if in_epoch:
            _check_epoch(epoch.parts, there, self._differences)
        new = {}
        for leaf, part, of_epoch in zip(watch.tree.leaves, saved.parts, epoch.parts, strict=False):
            if part.is_direct:
                first = of_epoch.files[0] if in_epoch else None
                new[id(leaf)] = _arrangement(leaf, part.files[0], first, files["changing"])
        changed = [
            each
            for each in new.values()
            if each.now is not each.dataset._file_set
            or each.later is not each.dataset._next_file_set
        ]
        try:
            if changed:
                change = FileChange(self._for_session, changed)
                stack.enter_context(change.trial())
                self._file_change = change
        except CannotFollow as reason:
            if in_epoch:
                raise ValueError(
                    f"{_MID_EPOCH} over other files: {self._differences}. The dataset cannot go "
                    f"back to those, because {reason}. Load a state from the end of an epoch, or "
                    "this one over the files that it had"
                ) from None
        assert watch.numbering is not None
        self._renumbering = Renumbering(saved, watch.numbering, unknown)


def _has_same_parts(saved: list[dict[str, Any]], parts: Sequence[DatasetPart]) -> bool:
    """Say whether the dataset begins with parts of the saved kinds."""
    kinds = [(part.is_direct, len(part.files)) for part in parts[: len(saved)]]
    return kinds == [(part["direct"], len(part["files"])) for part in saved]


def _check_rewrapped(saved: list[dict[str, Any]], parts: Sequence[DatasetPart]) -> None:
    """Raise unless a dataset that is put together in another way has the same files in order."""
    had = [(f["names"], f["rows"]) for part in saved for f in part["files"]]
    has = [(f.names, f.rows) for part in parts for f in part.files]
    first, second = _flattened(had, whole=True), _flattened(has, whole=True)
    if first != second:  # the roots may lie elsewhere now
        first, second = _flattened(had, whole=False), _flattened(has, whole=False)
    if first != second or len(dict(first)) < len(first):
        names = sorted({name for name, _ in set(first) ^ set(second)})
        raise ValueError(
            "it was saved over a dataset of other parts or wrappers, and its files "
            f"{name_keys(names or list(dict(first)))} cannot be matched with this one's. Put the "
            "dataset together as it was"
        )


def _flattened(
    lists: Sequence[tuple[Sequence[str], Sequence[int]]], *, whole: bool
) -> list[tuple[str, int]]:
    files = (file for names, rows in lists for file in zip(names, rows, strict=True))
    return [(name if whole else name.rpartition("/")[2], rows) for name, rows in files]


def _located(saved: list[dict[str, Any]], parts: Sequence[DatasetPart]) -> Numbering:
    """Return a saved numbering, with the paths of today's files. Missing ones keep their names."""
    had = [files["folder"] for part in saved for files in part["files"]]
    has = _folders([files for part in parts for files in part.files])
    places = {folder: place for place, folder in enumerate(has)}
    if any(has[n] != folder and folder in places for n, folder in enumerate(had)):
        raise ValueError(
            "it was saved over FileDatasets in another order. Give the ConcatDataset its parts in "
            "the old order, and new ones last"
        )
    located = []
    for part, own in zip(saved, parts, strict=False):
        files = tuple(map(_located_files, part["files"], own.files))
        located.append(DatasetPart(part["length"], files, part["direct"], part["selection"]))
        if not own.is_direct and _has_same_files(located[-1], own) and own.length != part["length"]:
            raise ValueError(
                f"it was saved over a dataset with a part of length {part['length']}, and that "
                f"now has {own.length}. Load it into a loader over the same data"
            )
    return Numbering(tuple(located))


def _located_files(saved: dict[str, Any], own: FileList) -> FileList:
    names: list[str] = saved["names"]
    counts = dict(zip(names, saved["rows"], strict=True))
    if not (paths := own.paths_by_name(counts)):
        raise ValueError(
            f"it was saved over the files {name_keys(names)}, none of which is known among "
            f"{name_keys(own.names)}. Load it into a loader over the same data, given by its "
            "folder or a glob"
        )
    return FileList([paths.get(name, name) for name in names], saved["rows"], saved["shown"])


def _shown(part: DatasetPart) -> list[list[tuple[str, int]]]:
    return [list(files.counts(only_shown=True).items()) for files in part.files]


def _has_same_files(saved: DatasetPart, own: DatasetPart) -> bool:
    return _shown(saved) == _shown(own)


def _is_other_subset(saved: DatasetPart, own: DatasetPart) -> bool:
    """Say whether both are `Subset`s of the same files, and take other rows of them."""
    selections = {saved.selection, own.selection}
    return len(selections - {None}) == 2 and _has_same_files(saved, own)


def _is_known(saved: DatasetPart, own: DatasetPart) -> bool:
    """Say whether the rows of a part can be found again, as far as their files are there."""
    if own.is_direct or _has_same_files(saved, own):
        return True
    if own.selection is None or (saved.length, saved.selection) != (own.length, own.selection):
        return False
    ((had,), (has,)) = _shown(saved), _shown(own)
    return has[: len(had)] == had


def _check_epoch(
    saved: Sequence[DatasetPart], parts: Sequence[DatasetPart], differences: str
) -> None:
    """Raise unless an epoch that was saved over these parts can go on."""
    if len(saved) != len(parts):
        raise ValueError(
            f"{_MID_EPOCH} over {len(saved)} parts, and this dataset has {len(parts)}. Give it the "
            "same parts, or load a state from the end of an epoch"
        )
    for part, own in zip(saved, parts, strict=True):
        if not _is_known(part, own):
            raise ValueError(
                f"{_MID_EPOCH} over a Subset, a PackedDataset or another wrapper of other files: "
                f"{differences}. Load it over the files that it had, or load a state from the end "
                "of an epoch"
            )
        if own.is_direct and not own.files[0].counts().items() >= set(_shown(part)[0]):
            raise ValueError(
                f"{_MID_EPOCH} that needs files which this dataset lacks: {differences}. Put them "
                "back and make the dataset anew, or load a state from the end of an epoch"
            )


def _describe_differences(saved: Sequence[DatasetPart], parts: Sequence[DatasetPart]) -> str:
    gone, recounted, new = list[str](), list[str](), list[str]()
    for part, own in zip(saved, parts, strict=False):
        for files, own_files in zip(part.files, own.files, strict=True):
            had, has = files.counts(only_shown=True), own_files.counts()
            gone += [path for path in had if path not in has]
            recounted += [path for path in had if has.get(path, had[path]) != had[path]]
            new += [path for path in has if path not in had]
    kinds = {"gone": gone, "of another row count": recounted, "new": new}
    found = [f"{name_keys(paths)} are {kind}" for kind, paths in kinds.items() if paths]
    return ", and ".join(found) or "they are in another order"


def _arrangement(dataset: Any, saved: FileList, epoch: FileList | None, changing: bool) -> NewFiles:
    """Return the files with which a dataset goes on as the saved loader would have."""
    there = (dataset._next_file_set or dataset._file_set).listed
    counts = dict(zip(there.paths, there.rows, strict=True))
    first = {} if epoch is None else epoch.counts(only_shown=True)
    had = [path for path in {**first, **saved.counts()} if path in counts]
    known = set(had)
    is_in_order = [path for path in there.paths if path in known] == had
    if epoch is None and is_in_order and not changing:
        return NewFiles(dataset, dataset._arranged(there.paths))
    whole = dataset._arranged([*had, *(path for path in there.paths if path not in known)])
    waiting = {path: counts[path] for path in whole.listed.paths[len(first) :]}
    if not first or not any(waiting.values()):
        return NewFiles(dataset, whole)
    return NewFiles(dataset, dataset._arranged(list(first), waiting), whole)
