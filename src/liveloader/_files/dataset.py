"""The public `FileDataset` class, and the checks of its arguments."""

from __future__ import annotations

import bisect
import codecs
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch.utils.data import Dataset

from .._formats.readers import KNOWN, format_of
from .._formats.source import Parsing
from .._tree.block_stores import BlockStore
from .._tree.slices import SequenceColumn
from .._types import Array, Integers
from .._util.messages import add_note, name_key, whole_number
from .file import File
from .file_list import FileList
from .file_sets import FileOpener, FileSet
from .finding import as_places, find_files
from .images import DecodeImages
from .index_store import IndexStore, default_folder
from .on_demand.opening import fetch_settings, open_table
from .on_demand.settings import FetchSettings
from .sequence_columns import sequence_columns
from .sequences import Sequences
from .table import Table
from .windows import FLAT_FORMATS, TokenWindows, check_flat_files, token_type

Path: TypeAlias = "str | os.PathLike[str]"
_FORMATS = ", ".join(dict.fromkeys(KNOWN.values()))


class FileDataset(Dataset[Any]):
    """The rows of many files as one map-style dataset, without holding them in memory.

    It reads .npy, .npz, .pt, HDF5, Parquet, Arrow, CSV, TSV, JSON Lines, .txt, WebDataset's .tar
    and flat .bin files of tokens. What cannot be memory-mapped is decoded once, into a cache.

    Args:
        paths_or_glob: A path, folder, glob or fsspec URL, or a list of them. All their files are
            put in natural order. A loader's `refresh()` lists them again, and appends new ones.
        columns: The columns to read, in this order.
        reader: For any other format: `reader(path)` returns a sequence of the file's samples.
        images: Columns of encoded images, to be decoded to RGB PIL images.
        max_open: How many of `reader`'s sequences each process keeps open.
        format: The format of all files, whatever their extensions.
        dtype: The type that the tokens of .bin files were written in, such as "uint16".
        window: Cuts flat .bin or .npy files into rows of this many tokens, as int64. A row never
            spans files, and a file's last tokens are left out if they do not fill one.
        stride: The number of tokens from one row's start to the next. By default `window`.
        text_columns: Columns that stay text, even if they look like numbers.
        encoding: The encoding of text files that are not UTF-8 and have no byte-order mark.
        delimiter: The cell separator. By default it is detected from the first lines.
        decimal: "." or ",". By default a point; in files with semicolons it is detected.
        thousands: The mark between groups of digits.
        quoted: False if a quote is an ordinary character.
        escape: The character that makes the next one ordinary, such as Spark's backslash.
        skip_lines: The number of lines above the header or data. By default a title is skipped.
        names: The column names of files that have no header.
        missing: Further spellings of a missing number.
        keep_blank_lines: Whether the blank lines of a .txt file are samples too.
        partitioning: "hive" makes columns of folder names such as `year=2024`.
        max_decoded_bytes: The most that one file may expand to. By default 200 times its size, and
            at least 1 GiB.
        cache_dir: The cache folder. By default $LIVELOADER_CACHE, or ~/.cache/liveloader.
        storage_options: Options for fsspec, such as credentials.
        cache_size: A limit on the cache, such as "20GB". Blocks of the files are then fetched when
            they are needed, and evicted afterwards. Shuffle with `BlockShuffleSampler`.
        index: The file that `python -m liveloader index` wrote. With it, files that have no footer
            need not be read to count their rows. Blocks are then fetched when they are needed.
    """

    _rows: Table | Sequences
    _images: DecodeImages | None
    _paths: tuple[str, ...]
    _starts: list[int]
    _opener: FileOpener | None = None  # which an older pickle lacks
    _next_file_set: FileSet | None = None
    """The files that take the place of `_file_set` when a loader's next epoch begins."""

    def __init__(
        self,
        paths_or_glob: Path | Iterable[Path],
        *,
        columns: Iterable[str] | None = None,
        reader: Callable[[str], Any] | None = None,
        images: Iterable[str] = (),
        max_open: int = 64,
        format: str | None = None,
        dtype: Any = None,
        window: int | None = None,
        stride: int | None = None,
        text_columns: Iterable[str] = (),
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        quoted: bool = True,
        escape: str | None = None,
        skip_lines: int | None = None,
        names: Iterable[str] | None = None,
        missing: Iterable[str] = (),
        keep_blank_lines: bool = False,
        partitioning: str | None = None,
        max_decoded_bytes: int | None = None,
        cache_dir: Path | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_size: int | str | None = None,
        index: Path | None = None,
    ) -> None:
        parsing = Parsing(
            columns=_as_strings("columns", columns),
            text_columns=_as_strings("text_columns", text_columns) or (),
            encoding=encoding,
            delimiter=delimiter,
            decimal=decimal,
            thousands=thousands,
            quoted=bool(quoted),
            escape=escape,
            skip_lines=skip_lines,
            names=_as_strings("names", names),
            missing=_as_strings("missing", missing) or (),
            keep_blank_lines=bool(keep_blank_lines),
            dtype=token_type(dtype),
        )
        _check_parsing(parsing)
        windows = TokenWindows.of(window, stride, parsing.dtype)
        format, max_open = _known_format(format), whole_number("max_open", max_open)
        if reader is not None and not callable(reader):
            raise TypeError(f"reader should be a function of a path, but got {reader!r}")
        if reader is not None and (
            format or images or windows or partitioning or parsing != Parsing()
        ):
            raise ValueError(
                "A reader decides what the samples are, so columns=, images=, format=, window=, "
                "partitioning= and the options for text cannot be used with it"
            )
        if reader is not None and (cache_size is not None or index is not None):
            raise ValueError(
                "A reader must open every file to count its rows, so cache_size= and index= cannot "
                "be used with it"
            )
        if max_decoded_bytes is not None:
            max_decoded_bytes = whole_number("max_decoded_bytes", max_decoded_bytes)

        storage = dict(storage_options or {})
        folder = default_folder() if cache_dir is None else os.fspath(cache_dir)
        cache = IndexStore(folder, parsing, format, max_decoded_bytes, storage)
        settings = None
        if cache_size is not None or index is not None:
            settings = fetch_settings(
                cache_size, folder, parsing, format, max_decoded_bytes, storage
            )
        given = storage, partitioning, format, parsing, windows, reader, max_open
        options = _FileOptions(*given, cache, settings, index)
        self._opener = FileOpener(options.find, options.open_rows)
        self._image_columns = _as_strings("images", images) or ()
        self._take_files(self._opener.first(as_places(paths_or_glob)), None)

    def __init_subclass__(cls, **options: Any) -> None:
        """Disable `__getitems__` in a subclass whose own `__getitem__` it would bypass."""
        super().__init_subclass__(**options)
        inherited = getattr(cls, "__getitems__", None) is FileDataset.__getitems__
        if inherited and cls.__getitem__ is not FileDataset.__getitem__:
            cls.__getitems__ = None  # type: ignore[assignment, method-assign]

    @property
    def files(self) -> tuple[str, ...]:
        """The absolute paths or URLs of the files, in the order of their rows."""
        return self._paths

    def locate(self, index: int) -> tuple[str, int]:
        """Return the file that holds a sample, and the sample's zero-based row in that file."""
        row = self._row(index)
        number = bisect.bisect_right(self._starts, row) - 1
        return self._paths[number], row - self._starts[number]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self._starts[-1]:
            index = self._row(index)
        if self._images is None:
            return self._rows.sample(index)
        return self._decoded(index, self._rows.sample(index))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        rows = np.array([self._row(index) for index in indices], np.int64)
        samples = self._rows.samples(rows) if len(rows) else []
        return samples if self._images is None else list(map(self._decoded, indices, samples))

    def _stored_sample(self, index: int) -> Any:
        return self._rows.sample(self._row(index))

    def _decoded(self, index: int, sample: Any) -> Any:
        assert self._images is not None
        try:
            return self._images(sample)
        except Exception as error:
            add_note(error, "Raised for {}, row {}.".format(*self.locate(index)))
            raise

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._starts[-1]:,} rows in {len(self._paths):,} files>"

    def _row(self, index: Any) -> int:
        try:
            row, length = operator.index(index), self._starts[-1]
        except TypeError:
            raise TypeError(f"A FileDataset's index is an integer, but got {index!r}") from None
        if not -length <= row < length:
            raise IndexError(f"Index {row} is out of range for a FileDataset of {length} rows")
        return row % length

    def _stored_values(self, field: Any, find: Callable[[Any], Array | None]) -> Array | None:
        return self._rows.stored_values(field, find)

    def _sequence_columns(self) -> dict[Any, SequenceColumn] | None:
        return sequence_columns(self._rows) if isinstance(self._rows, Table) else None

    @property
    def _on_demand(self) -> BlockStore | None:
        return self._rows if isinstance(self._rows, BlockStore) else None

    def _block_sizes(self) -> Integers:
        """Return the size of each shuffle block: a file, or an equal part of a large file."""
        if self._on_demand is not None:
            return self._on_demand.block_sizes
        sizes = []
        for rows, most in zip(self._rows.lengths, self._rows.block_rows, strict=True):
            count = -(-rows // most)
            sizes += [(rows + part) // count for part in range(count)]
        return np.array(sizes, np.int64)

    # What a loader needs in order to change the files

    @functools.cached_property
    def _file_set(self) -> FileSet:
        """The present files. Only an older pickle comes here, since `_take_files` sets them."""
        listed = FileList(self._paths, self._rows.lengths, len(self._paths))
        return FileSet((), self._rows, listed)

    def _take_files(self, now: FileSet, later: FileSet | None) -> None:
        wanted, listed = self._image_columns, now.listed
        vars(self).update(  # in one step, since other threads may be reading
            _rows=now.rows,
            _images=DecodeImages.of(wanted, now.fields) if wanted and now.fields else None,
            _paths=listed.paths[: listed.shown],
            _starts=[0, *itertools.accumulate(listed.rows[: listed.shown])],
            _file_set=now,
            _next_file_set=later,
        )

    def _can_change_files(self) -> bool:
        """Say whether the files can be found again, and no attribute has a value for each row."""
        tables = (v for name, v in vars(self).items() if name not in ("_paths", "_starts"))
        sizes = (len(v) for v in tables if isinstance(v, list) or getattr(v, "ndim", None))
        return self._opener is not None and not (len(self) and len(self) in sizes)

    @property
    def _known_sets(self) -> list[FileSet]:
        return [self._file_set, *filter(None, [self._next_file_set])]

    def _find_files(self) -> Sequence[File]:
        """Return the files that there are now: the dataset's own in their order, then new ones."""
        return () if self._opener is None else self._opener.find_again(self._known_sets)

    def _open_files(self, files: Sequence[File], waiting: Mapping[str, int] = {}) -> FileSet:
        assert self._opener is not None
        return self._opener.open(files, self._known_sets, waiting)

    def _arranged(self, paths: Sequence[str], waiting: Mapping[str, int] = {}) -> FileSet:
        """Return some of the files that were last found, in this order."""
        by_path = {file.path: file for file in self._known_sets[-1].files}
        return self._open_files([by_path[path] for path in paths], waiting)


class _FileOptions(NamedTuple):
    """The arguments that decide which files a dataset takes, and how it opens them."""

    storage: Mapping[str, Any]
    partitioning: str | None
    format: str | None
    parsing: Parsing
    windows: TokenWindows | None
    reader: Callable[[str], Any] | None
    max_open: int
    cache: IndexStore
    on_demand: FetchSettings | None
    index_file: Any

    @property
    def by_extension(self) -> bool:
        return self.reader is None and self.format is None

    def find(self, places: Sequence[Any]) -> list[File]:
        # In a folder of other data, a .bin file is more likely a model than tokens.
        taken = FLAT_FORMATS if self.windows else set(KNOWN.values()) - {"bin"}
        files = find_files(
            places,
            lambda name: not self.by_extension or format_of(name) in taken,
            self.storage,
            self.partitioning,
            has_reader=self.reader is not None,
        )
        if not isinstance(index := self.index_file, str | os.PathLike):
            return files
        own = os.fspath(index), os.path.abspath(index)  # it may lie among .json files
        return [file for file in files if file.path not in own] or files

    def open_rows(self, files: Sequence[File], counted: Mapping[str, int]) -> Table | Sequences:
        if self.reader is not None:
            return Sequences(files, self.cache, self.reader, self.max_open, counted)
        if self.by_extension:
            _check_extensions(files)
        check_flat_files(files, self.format, self.parsing.dtype, self.windows is not None)
        if self.on_demand is None:
            return Table(files, self.cache, self.parsing, self.windows)
        return open_table(files, self.on_demand, self.index_file, self.windows)


def _as_strings(name: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    found = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(word, str) for word in found):
        raise TypeError(f"{name} should be a list of strings, but got {name_key(given)}")
    if not found and name in ("columns", "names"):
        raise ValueError(f"{name} is empty. Leave it out to take the columns that the files have.")
    return tuple(word.strip() for word in found)


def _check_parsing(parsing: Parsing) -> None:
    if parsing.encoding is not None:
        try:
            "".encode(codecs.lookup(parsing.encoding).name)
        except (LookupError, TypeError):
            raise ValueError(f"encoding={parsing.encoding!r} is not a text encoding") from None
    for name in ("delimiter", "thousands", "escape"):
        mark = getattr(parsing, name)
        is_mark = isinstance(mark, str) and len(mark) == 1 and mark.isascii() and not mark.isalnum()
        if mark is not None and (not is_mark or mark in '"\r\n\0'):
            raise ValueError(
                f"{name} should be one punctuation mark, space or tab, but got {mark!r}"
            )
    if parsing.decimal not in (None, ".", ","):
        raise ValueError(f'decimal should be "." or ",", but got {parsing.decimal!r}')
    if parsing.decimal is not None and parsing.decimal == parsing.thousands:
        raise ValueError(f"decimal and thousands cannot both be {parsing.decimal!r}")
    skipped = parsing.skip_lines
    if skipped is not None and (type(skipped) is not int or skipped < 0):
        raise ValueError(f"skip_lines should be a number of lines, but got {skipped!r}")


def _known_format(given: Any) -> str | None:
    if given is None:
        return None
    if (name := KNOWN.get(str(given).lower().lstrip("."))) is None:
        raise ValueError(f"format should be one of {_FORMATS}, but got {given!r}")
    return name


def _check_extensions(files: Sequence[File]) -> None:
    if unknown := next((file for file in files if format_of(file.name) is None), None):
        raise ValueError(
            f"{unknown.path}: its extension is of no format that FileDataset reads. If it is one "
            f"of {_FORMATS}, pass that as format=. Otherwise pass reader=, or narrow the glob."
        )
