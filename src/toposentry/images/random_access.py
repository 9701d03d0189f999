"""Reading the images of archives and tables in any order.

A compressed archive can only be read from its start, and a table by row groups. The images that are wanted
next are therefore collected in one pass, as many as fit in a fixed amount of memory.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path, PurePath
from typing import Any

from toposentry.errors import ToposentryError
from toposentry.images.containers import ContainerFile, Entry
from toposentry.images.contents import require_no_image
from toposentry.images.encoded import FileInMemory, held_bytes
from toposentry.images.files import is_image
from toposentry.results import Skipped, Unreadable

_MAX_WINDOW_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class Address:
    """Where an image lies in a container, with its size in memory and its true class.

    `part` numbers the container's members or rows, and `place` the entries that one of those gives.
    """

    path: Path
    part: int
    place: int
    size: int
    class_index: int | None
    class_name: str | None


def addresses(container: ContainerFile) -> Iterator[Address | Unreadable]:
    """Yield the address of each image in a container, after one pass over it that decodes no image file."""
    for (part, place), entry in _placed(container):
        if isinstance(entry, FileInMemory) and entry.may_skip and not is_image(entry.content):
            try:
                require_no_image(entry.content, PurePath(entry.name))
            except ToposentryError as error:
                yield Unreadable(entry.name, str(error))
        elif not isinstance(entry, Unreadable):
            yield Address(container.path, part, place, held_bytes(entry), entry.class_index, entry.class_name)
        elif not isinstance(entry, Skipped):
            yield entry


def fetch(items: Iterable[Any]) -> Iterator[Any]:
    """Yield `items` in order, with the image in place of each `Address` among them."""
    window, size = [], 0
    for item in items:
        window.append(item)
        size += item.size if isinstance(item, Address) else 0
        if not size or size > _MAX_WINDOW_BYTES:
            yield from _fetch_window(window)
            window, size = [], 0
    yield from _fetch_window(window)


def _fetch_window(items: list[Any]) -> Iterator[Any]:
    wanted, found = defaultdict[Path, set[tuple[int, int]]](set), dict[tuple[Path, int, int], Entry]()
    for item in items:
        if isinstance(item, Address):
            wanted[item.path].add((item.part, item.place))
    for path, places in wanted.items():
        container = ContainerFile(path, sorted({part for part, _ in places}))
        found |= {(path, *place): entry for place, entry in _placed(container) if place in places}
    for item in items:
        if not isinstance(item, Address):
            yield item
        elif isinstance(entry := found.get((item.path, item.part, item.place)), Unreadable | None):
            raise ToposentryError(f"{item.path} changed while it was being read; run the command again")
        else:
            yield entry


def _placed(container: ContainerFile) -> Iterator[tuple[tuple[int, int], Entry]]:
    for part, entries in groupby(container.read(), itemgetter(0)):
        yield from (((part, place), entry) for place, (_, entry) in enumerate(entries))
