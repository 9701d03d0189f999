"""Class names, from a list, a mapping, or a file of lines, JSON or CSV."""

import ast
import csv
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike

Labels = PathLike | Iterable[str] | Mapping[int, str] | Mapping[str, int]
_PLAINLY = 'save the names in their classes\' order as a JSON list, such as ["cat", "dog"]'
# Keys under which a configuration holds its labels, and the headings of a table's columns, best first.
_KEYS = ("id2label", "label_names", "class_names", "labels", "classes", "names", "categories")
_KEYS_BY_NAME = ("label2id", "class_to_idx")
_NAME_HEADING = re.compile(r"display ?name|((class|label|category) ?)?names?|labels?|class(es)?|category")
_INDEX_HEADING = re.compile(r"((class|label|category) ?)?(id|idx|index|no|number)?|#")
_INDEX = re.compile(r"\d+(\.0+)?")
_SYNSET = r"n\d{8}"
_SYNSET_LINE = re.compile(rf"{_SYNSET}[\s,;:]+(.+)")
_NUMBERED_LINE = re.compile(r"[(\[]?(\d+)(\s*[.)\]]\s+|\s*[:,;=|\t]\s*|\s+-\s+|\s+)(.+)")
_QUOTED_LINE = re.compile(r"""(["'])(.+)\1\s*,?""")
_BULLET_LINE = re.compile(r"[-*•]\s+(.+)")


def read_labels(labels: Labels) -> tuple[str, ...]:
    """The names in their classes' order. Repeated names are kept, and blank lines or items are dropped."""
    if isinstance(labels, str | os.PathLike):
        path = Path(labels).expanduser()
        try:
            text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ToposentryError(
                f"cannot read the labels file {labels} ({first_line(error)}); "
                "give a UTF-8 text file with one class name a line"
            ) from error
        if "\0" in text:
            raise ToposentryError(f"the labels file {labels} is not UTF-8 text; save it as UTF-8")
        try:
            labels = _from_text(text, path.suffix.lower())
        except (ToposentryError, csv.Error) as error:
            raise ToposentryError(f"cannot read the labels file {path}: {error}; {_PLAINLY}") from None
    elif isinstance(labels, Mapping):
        try:
            labels = _from_data(labels)
        except ToposentryError as error:
            raise ToposentryError(f"cannot read the labels: {error}; give a list of names") from None
    names = tuple(name for name in map(_clean, labels) if name)
    if len(set(names)) < 2:
        raise ToposentryError(f"got {len(set(names))} distinct label(s); give at least two, one a line")
    return names


def check_guessed_labels(labels: Sequence[str]) -> None:
    """Refuse the prompts of a format 1 file if they are the raw lines of a numbered, JSON or CSV file."""
    meant = labels
    with suppress(ToposentryError, csv.Error):
        meant = _from_text("\n".join(labels), "")
    if wrong := [label for label in labels if label not in meant]:
        raise ToposentryError(
            f"this sentry was fitted on a labels file that was misread, with '{wrong[0]}' as a class; "
            "fit again"
        )


def _clean(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def _from_text(text: str, suffix: str) -> list[str]:
    if suffix in (".yaml", ".yml", ".xml", ".pbtxt", ".py", ".toml", ".jsonl"):
        raise ToposentryError(f"{suffix} files are not read")
    if suffix == ".json" or re.match(r"""\s*(\{|\[\s*["'{\[])""", text):
        return _from_data(_parsed(text))
    lines = [
        line
        for line in text.splitlines(keepends=True)
        if line.strip() and not line.startswith(("# ", "sep="))
    ]
    is_table = suffix in (".csv", ".tsv")
    if len(lines) == 1 and not is_table:
        return max(
            (next(csv.reader(lines, delimiter=mark, skipinitialspace=True)) for mark in ",;\t"), key=len
        )
    for mark in "\t;|,":
        rows = [list(map(_clean, row)) for row in csv.reader(lines, delimiter=mark, skipinitialspace=True)]
        if (names := _from_rows(rows, is_table=is_table)) is not None:
            return names
    if is_table:
        lines = [row[0] if not any(row[1:]) else ", ".join(row) for row in rows if any(row)]
        if len(lines) == 1:
            raise ToposentryError("it has only one row")
        if lines and _INDEX_HEADING.fullmatch(_heading(lines[0])):
            raise ToposentryError("it has a column of indices and none of names")
        lines = lines[bool(lines and _NAME_HEADING.fullmatch(_heading(lines[0]))) :]
    return _from_lines([line.strip() for line in lines])


def _parsed(text: str) -> Any:
    """JSON, or a list or dict as Python prints it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
        raise ToposentryError(f"it is not valid JSON ({first_line(error)})") from None


def _from_data(data: Any) -> list[str]:
    if isinstance(data, Mapping):
        for key in (*_KEYS, *_KEYS_BY_NAME):
            if isinstance(data.get(key), Mapping | list):
                return _from_data(data[key])
        keys, values = list(map(str, data)), list(data.values())
        if all(_INDEX.fullmatch(str(value)) for value in values) and not all(
            isinstance(v, str) for v in values
        ):
            return _in_order(values, keys)
        if all(_INDEX.fullmatch(key) for key in keys):
            return _in_order(keys, list(map(_name, values)))
        if all(_INDEX.fullmatch(str(value)) for value in values):
            return _in_order(values, keys)
        if all(re.fullmatch(_SYNSET, key) for key in keys):
            return [_name(value).split(",")[0] for value in values]
        raise ToposentryError("it maps neither indices to names nor names to indices, and has no id2label")
    if not isinstance(data, list):
        raise ToposentryError("it holds neither a list nor a mapping")
    if data and all(isinstance(item, Mapping) for item in data):
        rows = [
            [_clean(item.get(key) if item.get(key) is not None else "") for key in data[0]] for item in data
        ]
        return _from_columns(list(map(str, data[0])), rows)
    if data and all(isinstance(item, list | tuple) and len(item) == 2 for item in data):
        return _from_columns(None, [list(map(_clean, item)) for item in data])
    return list(map(_name, data))


def _name(value: Any) -> str:
    """Keras' index of ImageNet gives each class as a pair of synset and name."""
    if isinstance(value, list) and len(value) == 2 and re.fullmatch(_SYNSET, str(value[0])):
        value = value[1]
    if not isinstance(value, str | int) or not _clean(value):
        raise ToposentryError(f"{value!r:.40} is not a class name")
    return str(value)


def _heading(cell: str) -> str:
    return _clean(re.sub("[_.-]", " ", cell.lower()))


def _from_rows(rows: list[list[str]], *, is_table: bool) -> list[str] | None:
    """None unless the rows form a table of several columns. A title may stand above it."""
    rows = [row for row in rows if any(row)]
    start = next((place for place, row in enumerate(rows) if sum(map(bool, row)) > 1), len(rows))
    titles, rows = rows[:start], rows[start:]
    if len(rows) < max(2, len(titles)):
        return None
    first, columns = rows[0], list(zip(*rows[1:], strict=False))
    coded = [place for place, column in enumerate(columns[: len(first)]) if all(map(_is_code, column))]
    is_named = any(_NAME_HEADING.fullmatch(_heading(cell)) for cell in first) and not any(
        map(_is_code, first)
    )
    has_header = is_named or any(not _is_code(first[place]) for place in coded)
    # Names may hold commas, so a text file is a table only if it has a header or a column of numbers.
    if not (is_table or coded or has_header) or (titles and not (coded or has_header)):
        return None
    if odd := [row for row in rows if any(row[len(first) :]) or len(row) < len(first)]:
        if has_header:
            raise ToposentryError(f"the row '{' '.join(odd[0]):.60}' does not have {len(first)} columns")
        return None
    return _from_columns(first if has_header else None, [row[: len(first)] for row in rows[has_header:]])


def _is_code(cell: str) -> bool:
    return bool(_INDEX.fullmatch(cell) or re.fullmatch(_SYNSET, cell))


def _from_columns(header: list[str] | None, rows: list[list[str]]) -> list[str]:
    headings = map(_heading, header or [""] * len(rows[0]))
    columns = [pair for pair in zip(headings, zip(*rows, strict=True), strict=True) if any(pair[1])]
    numbers = [(heading, cells) for heading, cells in columns if all(map(_INDEX.fullmatch, cells))]
    texts = [(heading, cells) for heading, cells in columns if not all(map(_is_code, cells))]
    named = [cells for heading, cells in texts or numbers if _NAME_HEADING.fullmatch(heading)]
    if len(found := named or [cells for _, cells in texts]) != 1:
        raise ToposentryError("cannot tell which column holds the names, as not just one is headed 'name'")
    names = list(map(_name, found[0]))
    if any(re.fullmatch(_SYNSET, cell) for cell in rows[0]):
        names = [name.split(",")[0] for name in names]
    # pandas writes row numbers under an empty heading, and a column such as `count` is no index at all.
    indices = [cells for heading, cells in numbers if heading and _INDEX_HEADING.fullmatch(heading)]
    indices = indices or [cells for _, cells in numbers if _counts_up(cells) or not header]
    orders = {tuple(_in_order(cells, names)) for cells in indices}
    if len(orders) > 1:
        raise ToposentryError("two columns of numbers put the classes in different orders")
    return list(orders.pop()) if orders else names


def _from_lines(lines: list[str]) -> list[str]:
    for pattern in (_BULLET_LINE, _QUOTED_LINE):
        if all(matches := list(map(pattern.fullmatch, lines))):
            lines = [match.groups()[-1] for match in matches if match]
    if synsets := _all_or_few(_SYNSET_LINE, lines):
        return [match[1].split(",")[0] for match in synsets]
    spaced = [match[3] for line in lines if (match := _NUMBERED_LINE.fullmatch(line)) and match[2] == " "]
    # In "1 star", "2 stars" and "3 stars" the number is part of the name.
    if len({name.removesuffix("s") for name in spaced}) < len(spaced) * 0.6:
        return lines
    if numbered := _all_or_few(_NUMBERED_LINE, lines):
        return _in_order([match[1] for match in numbered], _from_lines([match[3] for match in numbered]))
    return lines


def _all_or_few(pattern: re.Pattern[str], lines: list[str]) -> list[re.Match[str]]:
    """Every line's match, below any header. Empty if so few lines match that they are ordinary names."""
    matches = list(map(pattern.fullmatch, lines))
    if sum(map(bool, matches)) <= len(lines) / 2:
        return []
    start = not matches[0] and bool(_NAME_HEADING.search(_heading(lines[0])))
    if odd := [line for line, match in zip(lines[start:], matches[start:], strict=True) if not match]:
        raise ToposentryError(f"most lines are a number and a name, but '{odd[0]:.60}' is not")
    return [match for match in matches if match]


def _counts_up(indices: Sequence[object]) -> bool:
    """From 0 in any order, or from 1 in order. Shuffled numbers from 1 are usually names of folders."""
    numbers = [int(str(index).partition(".")[0]) for index in indices]
    return sorted(numbers) == list(range(len(numbers))) or numbers == list(range(1, len(numbers) + 1))


def _in_order(indices: Sequence[object], names: Sequence[str]) -> list[str]:
    if not _counts_up(indices):
        raise ToposentryError(
            f"its numbers ({', '.join(map(str, indices[:4]))}, ...) are not 0 to {len(names) - 1} once each, "
            "nor do they count up from 1"
        )
    return [name for _, name in sorted(zip((float(str(index)) for index in indices), names, strict=True))]
