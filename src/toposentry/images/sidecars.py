"""Giving the images of a WebDataset shard the labels that lie beside them, as `7.cls` lies beside `7.jpg`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from toposentry.images.encoded import FileInMemory, held_bytes
from toposentry.images.fields import Label, as_label, label_key

# A sample that is larger than this is passed on in pieces, and may lose its label.
_MAX_SAMPLE_FILES, _MAX_SAMPLE_BYTES = 64, 32 << 20
_MAX_JSON_BYTES = 1 << 16


def with_labels[Entry](entries: Iterable[tuple[int, Entry]]) -> Iterator[tuple[int, Entry]]:
    """Yield an archive's numbered entries in the same order, with the labels from their sidecar files.

    A sample is a run of members whose names are equal up to the first dot.
    """
    sample, key, size = list[tuple[int, Entry]](), "", 0
    for number, entry in entries:
        folder, _, name = entry.name.rpartition("/") if isinstance(entry, FileInMemory) else ("", "", ".")
        # macOS puts a hidden file before each member, which must not divide a sample.
        own = key if name.startswith(".") else f"{folder}/{name.partition('.')[0]}"
        if own != key or len(sample) >= _MAX_SAMPLE_FILES or size > _MAX_SAMPLE_BYTES:
            yield from _labelled(sample)
            sample, key, size = [], own, 0
        sample.append((number, entry))
        size += held_bytes(entry)
    yield from _labelled(sample)


def _labelled[Entry](sample: list[tuple[int, Entry]]) -> Iterator[tuple[int, Entry]]:
    labels = (_label_in(entry) for _, entry in sample if isinstance(entry, FileInMemory))
    index, name = next((label for label in labels if label != (None, None)), (None, None))
    for number, entry in sample:
        if isinstance(entry, FileInMemory) and (index is not None or name is not None):
            entry = replace(entry, class_index=index, class_name=name)
        yield number, entry


def _label_in(file: FileInMemory) -> Label:
    if file.name.rpartition("/")[2].startswith("."):
        return None, None
    if file.name.endswith(".cls"):
        return as_label(file.content)
    if file.name.endswith(".json") and len(file.content) <= _MAX_JSON_BYTES:
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(file.content), dict):
                return as_label(fields.get(label_key(fields)))
    return None, None
