"""Reading the image files in the rows of a Parquet table. This module needs the extra `parquet`."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import IO, Any

from pyarrow import parquet

from toposentry.errors import ToposentryError, first_line
from toposentry.images import limits
from toposentry.images.cells import files_in, image_columns, is_one_file
from toposentry.images.encoded import FileInMemory
from toposentry.images.fields import NO_IMAGE, as_label, is_image_key, label_key
from toposentry.images.limits import Budget, LimitError
from toposentry.results import Unreadable

_MAX_BATCH_ROWS = 64


class Table:
    """A Parquet file, whose rows are read a few at a time and in increasing order.

    Attributes:
        has_one_image: Whether each row holds exactly one image.
    """

    def __init__(self, name: str, file: IO[bytes], budget: Budget) -> None:
        self._name, self._file, self._budget = name, file, budget
        opened = parquet.ParquetFile(file)
        self._metadata, schema = opened.metadata, opened.schema_arrow
        self._columns = image_columns(schema)
        self.has_one_image = len(self._columns) == 1 and is_one_file(schema.field(self._columns[0]).type)
        self._label = label_key(
            [one.name for one in schema if not one.type.num_fields and one.name not in self._columns]
        )
        self._class_names = _class_names(schema.metadata, self._label)
        self._rows: Iterator[tuple[Any, int]] = iter(())
        self._group, self._position, self._failure = -1, 0, ""

    def rows(self) -> Iterator[Callable[[], Iterator[FileInMemory | Unreadable]]]:
        """Yield for each row a function that reads its images. A table with no image column has no rows."""
        groups = range(self._metadata.num_row_groups if self._columns else 0)
        sizes, start = [max(self._metadata.row_group(group).num_rows, 0) for group in groups], 0
        self._budget.spend(0, sum(sizes))
        for group, size in enumerate(sizes):
            for place in range(size):
                yield partial(self._read_row, f"{self._name}[{start + place}]", group, place)
            start += size
        if self._columns and start != self._metadata.num_rows:
            raise ToposentryError("it is damaged, as its counts of rows disagree; copy it again")

    def _read_row(self, name: str, group: int, place: int) -> Iterator[FileInMemory | Unreadable]:
        if group != self._group:
            self._rows, self._group, self._position, self._failure = self._read_group(group), group, 0, ""
        try:
            if not self._failure:
                batch, row = next(islice(self._rows, place - self._position, None))
        except LimitError:
            raise
        except Exception as error:  # pyarrow raises many types on damaged files.
            self._failure = f"its row group is damaged ({first_line(error)}); copy the file again"
        if self._failure:
            yield Unreadable(name, self._failure)
            return
        self._position, is_empty = place + 1, True
        label = as_label(self._label and batch[self._label][row].as_py(), self._class_names)
        for column in self._columns:
            own = name if self.has_one_image else f"{name}.{column}"
            for cell, found in files_in(batch[column][row], own, self.has_one_image or is_image_key(column)):
                self._budget.spend(len(found), int(not is_empty))
                is_empty = False
                yield (
                    FileInMemory(cell, found, *label) if isinstance(found, bytes) else Unreadable(cell, found)
                )
        if is_empty:
            yield Unreadable(name, NO_IMAGE)

    def _read_group(self, number: int) -> Iterator[tuple[Any, int]]:
        """Yield each row of a row group, as a batch and the row's index in it."""
        # The columns' own metadata is not consulted, because pyarrow ends the process if that is damaged.
        self._budget.spend(stored := max(self._metadata.row_group(number).total_byte_size, 1))
        # Parquet stores equal values once, so any one of them may be as large as the whole row group. That
        # sets the batch size. One row's list may repeat such a value, so its copies stay shared where that is
        # cheap.
        size = max(1, min(_MAX_BATCH_ROWS, limits.MAX_FILE_BYTES // stored))
        leaves = self._metadata.schema if stored <= limits.MAX_FILE_BYTES else []
        shared = [
            leaf.path for leaf in leaves if leaf.max_repetition_level and leaf.physical_type == "BYTE_ARRAY"
        ]
        given = 0
        try:
            for row in self._read_batches(number, size, shared):
                yield row
                given += 1
        except OSError, NotImplementedError:
            if not shared:
                raise
            # pyarrow cannot share values that are stored with a delta encoding.
            yield from islice(self._read_batches(number, size, []), given, None)

    def _read_batches(self, group: int, size: int, shared: list[str]) -> Iterator[tuple[Any, int]]:
        options = {"read_dictionary": shared, "pre_buffer": False, "buffer_size": 1 << 20}
        opened = parquet.ParquetFile(self._file, metadata=self._metadata, **options)
        columns = [*self._columns, *filter(None, [self._label])]
        for batch in opened.iter_batches(size, [group], columns, use_threads=False):
            yield from ((batch, row) for row in range(batch.num_rows))


def _class_names(metadata: Mapping[bytes, bytes] | None, column: str | None) -> list[str]:
    """Return the names that Hugging Face has recorded for the classes in `column`, if there are any."""
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        return list(
            map(str, json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]["names"])
        )
    return []
