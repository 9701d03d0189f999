"""Reading class names from a list, a mapping, or a text, JSON or CSV file.

In this module, labels are the names of a model's classes, and never the true classes of images.
"""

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
_FIX = 'save the names in their classes\' order as a JSON list, such as ["cat", "dog"]'
# A configuration file holds its labels under one of these keys. Earlier keys are preferred.
_KEYS = ("id2label", "label_names", "class_names", "labels", "classes", "names", "categories")
_KEYS_BY_NAME = ("label2id", "class_to_idx")
# These match the headings of a table's column of names and of its column of indices.
_NAME_HEADING = re.compile(r"display ?name|((class|label|category) ?)?names?|labels?|class(es)?|category")
_INDEX_HEADING = re.compile(r"((class|label|category) ?)?(id|idx|index|no|number)?|#")
_INDEX = re.compile(r"\d+(\.0+)?")
# A synset is WordNet's id for a class, such as ImageNet's n01440764.
_SYNSET = r"n\d{8}"
_SYNSET_LINE = re.compile(rf"{_SYNSET}[\s,;:]+(.+)")
_NUMBERED_LINE = re.compile(r"[(\[]?(\d+)(\s*[.)\]]\s+|\s*[:,;=|\t]\s*|\s+-\s+|\s+)(.+)")
_QUOTED_LINE = re.compile(r"""(["'])(.+)\1\s*,?""")
_BULLET_LINE = re.compile(r"[-*•]\s+(.+)")


def read_labels(labels: Labels, *, allow_one: bool = False) -> tuple[str, ...]:
    """Return the class names in the order of their indices. Duplicates are kept, and blanks are dropped.

    With `allow_one`, a single name is no error, as a multi-label model may have only one label.
    """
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
            raise ToposentryError(f"cannot read the labels file {path}: {error}; {_FIX}") from None
    elif isinstance(labels, Mapping):
        try:
            labels = _from_json(labels)
        except ToposentryError as error:
            raise ToposentryError(f"cannot read the labels: {error}; give a list of names") from None
    names = tuple(name for name in map(_tidy, labels) if name)
    if len(set(names)) < 2 and not (allow_one and len(names) == 1):
        raise ToposentryError(f"got {len(set(names))} distinct label(s); give at least two, one a line")
    return names


def check_guessed_labels(labels: Sequence[str]) -> None:
    """Refuse the class names in an old `.sentry` file if they are raw lines of a numbered, JSON or CSV file.

    Sentries that were saved in file format 1 took each line of any labels file as a class name.
    """
    reread = labels
    with suppress(ToposentryError, csv.Error):
        reread = _from_text("\n".join(labels), "")
    if wrong := [label for label in labels if label not in reread]:
        raise ToposentryError(
            f"this sentry was fitted on a labels file that was misread, with '{wrong[0]}' as a class; "
            "fit again"
        )


def _tidy(name: object) -> str:
    """Return `name` in Unicode's NFC form, with single spaces and none at either end."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def _from_text(text: str, suffix: str) -> list[str]:
    """Return the names in a file's `text`, which may be JSON, a table, or one name per line."""
    if suffix in (".yaml", ".yml", ".xml", ".pbtxt", ".py", ".toml", ".jsonl"):
        raise ToposentryError(f"{suffix} files are not read")
    if suffix == ".json" or re.match(r"""\s*(\{|\[\s*["'{\[])""", text):
        return _from_json(_parse_literal(text))
    lines = text.splitlines(keepends=True)
    lines = [line for line in lines if line.strip() and not line.startswith(("# ", "sep="))]
    is_table = suffix in (".csv", ".tsv")
    if len(lines) == 1 and not is_table:
        return max((_split(lines, delimiter)[0] for delimiter in ",;\t"), key=len)
    for delimiter in "\t;|,":
        rows = _split(lines, delimiter)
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


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    """Return the tidied cells of each line."""
    return [list(map(_tidy, row)) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]


def _parse_literal(text: str) -> Any:
    """Parse `text` as JSON, or else as a list or dict that Python printed."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
        raise ToposentryError(f"it is not valid JSON ({first_line(error)})") from None


def _from_json(data: Any) -> list[str]:
    """Return the names in a parsed list or mapping."""
    if isinstance(data, Mapping):
        for key in (*_KEYS, *_KEYS_BY_NAME):
            if isinstance(data.get(key), Mapping | list):
                return _from_json(data[key])
        keys, values = list(map(str, data)), list(data.values())
        # If both sides look like indices, the keys are taken as the indices only if all values are strings.
        has_index_values = all(_INDEX.fullmatch(str(value)) for value in values)
        has_index_keys = all(map(_INDEX.fullmatch, keys))
        if has_index_values and not (has_index_keys and all(isinstance(value, str) for value in values)):
            return _in_order(values, keys)
        if has_index_keys:
            return _in_order(keys, list(map(_class_name, values)))
        if all(re.fullmatch(_SYNSET, key) for key in keys):
            return [_class_name(value).split(",")[0] for value in values]
        raise ToposentryError("it maps neither indices to names nor names to indices, and has no id2label")
    if not isinstance(data, list):
        raise ToposentryError("it holds neither a list nor a mapping")
    if data and all(isinstance(item, Mapping) for item in data):
        rows = [["" if item.get(key) is None else _tidy(item[key]) for key in data[0]] for item in data]
        return _from_columns(list(map(str, data[0])), rows)
    if data and all(isinstance(item, list | tuple) and len(item) == 2 for item in data):
        return _from_columns(None, [list(map(_tidy, item)) for item in data])
    return list(map(_class_name, data))


def _class_name(value: Any) -> str:
    """Return `value` as a class name. Keras' ImageNet index gives each as a pair of synset and name."""
    if isinstance(value, list) and len(value) == 2 and re.fullmatch(_SYNSET, str(value[0])):
        value = value[1]
    if not isinstance(value, str | int) or not _tidy(value):
        raise ToposentryError(f"{value!r:.40} is not a class name")
    return str(value)


def _heading(cell: str) -> str:
    """Return a column heading in lower case, with spaces between its words."""
    return _tidy(re.sub("[_.-]", " ", cell.lower()))


def _from_rows(rows: list[list[str]], *, is_table: bool) -> list[str] | None:
    """Return the names in a table of several columns, or None if `rows` are no such table.

    Title lines may stand above the table. `is_table` says that the file is named as CSV or TSV.
    """
    rows = [row for row in rows if any(row)]
    start = next((index for index, row in enumerate(rows) if sum(map(bool, row)) > 1), len(rows))
    titles, rows = rows[:start], rows[start:]
    if len(rows) < max(2, len(titles)):
        return None
    first, columns = rows[0], list(zip(*rows[1:], strict=False))
    # These are the top cells of the columns that hold class ids below the first row.
    id_tops = [top for top, column in zip(first, columns, strict=False) if all(map(_is_class_id, column))]
    is_named = any(_NAME_HEADING.fullmatch(_heading(cell)) for cell in first)
    is_named = is_named and not any(map(_is_class_id, first))
    has_header = is_named or not all(map(_is_class_id, id_tops))
    # Names may hold commas, so a text file is a table only if it has a header or a column of numbers.
    if not (id_tops or has_header) and (titles or not is_table):
        return None
    if odd := [row for row in rows if any(row[len(first) :]) or len(row) < len(first)]:
        if has_header:
            raise ToposentryError(f"the row '{' '.join(odd[0]):.60}' does not have {len(first)} columns")
        return None
    return _from_columns(first if has_header else None, [row[: len(first)] for row in rows[has_header:]])


def _is_class_id(cell: str) -> bool:
    """Return whether `cell` is an index or a synset, and so is not a name."""
    return bool(_INDEX.fullmatch(cell) or re.fullmatch(_SYNSET, cell))


def _from_columns(header: list[str] | None, rows: list[list[str]]) -> list[str]:
    """Find the column of names, and return them in the order of the column of indices, if any."""
    headings = map(_heading, header or [""] * len(rows[0]))
    columns = [pair for pair in zip(headings, zip(*rows, strict=True), strict=True) if any(pair[1])]
    numbers = [(heading, cells) for heading, cells in columns if all(map(_INDEX.fullmatch, cells))]
    texts = [(heading, cells) for heading, cells in columns if not all(map(_is_class_id, cells))]
    named = [cells for heading, cells in texts or numbers if _NAME_HEADING.fullmatch(heading)]
    if len(found := named or [cells for _, cells in texts]) != 1:
        raise ToposentryError("cannot tell which column holds the names, as not just one is headed 'name'")
    names = list(map(_class_name, found[0]))
    if any(re.fullmatch(_SYNSET, cell) for cell in rows[0]):
        names = [name.split(",")[0] for name in names]
    # A column with an index heading is preferred, because pandas writes row numbers under an empty heading,
    # and a column such as `count` is no index at all.
    indices = [cells for heading, cells in numbers if heading and _INDEX_HEADING.fullmatch(heading)]
    indices = indices or [cells for _, cells in numbers if _counts_up(cells) or not header]
    orders = {tuple(_in_order(cells, names)) for cells in indices}
    if len(orders) > 1:
        raise ToposentryError("two columns of numbers put the classes in different orders")
    return list(orders.pop()) if orders else names


def _from_lines(lines: list[str]) -> list[str]:
    """Return one name per line, without any bullets, quotes, synsets or numbering."""
    for pattern in (_BULLET_LINE, _QUOTED_LINE):
        if all(matches := list(map(pattern.fullmatch, lines))):
            lines = [match.groups()[-1] for match in matches if match]
    if synsets := _match_lines(_SYNSET_LINE, lines):
        return [match[1].split(",")[0] for match in synsets]
    spaced = [match[3] for line in lines if (match := _NUMBERED_LINE.fullmatch(line)) and match[2] == " "]
    # In "1 star", "2 stars" and "3 stars" the number is part of the name.
    if len({name.removesuffix("s") for name in spaced}) < len(spaced) * 0.6:
        return lines
    if numbered := _match_lines(_NUMBERED_LINE, lines):
        return _in_order([match[1] for match in numbered], _from_lines([match[3] for match in numbered]))
    return lines


def _match_lines(pattern: re.Pattern[str], lines: list[str]) -> list[re.Match[str]]:
    """Return the match of `pattern` for every line below any header.

    If at most half of the lines match, they are ordinary names, and the result is empty. If most but not all
    of them match, that is an error.
    """
    matches = list(map(pattern.fullmatch, lines))
    if sum(map(bool, matches)) <= len(lines) / 2:
        return []
    start = not matches[0] and bool(_NAME_HEADING.search(_heading(lines[0])))
    if odd := [line for line, match in zip(lines[start:], matches[start:], strict=True) if not match]:
        raise ToposentryError(f"most lines are a number and a name, but '{odd[0]:.60}' is not")
    return [match for match in matches if match]


def _counts_up(indices: Sequence[object]) -> bool:
    """Return whether `indices` count from 0 in any order, or from 1 in ascending order.

    Shuffled numbers that start from 1 are usually the names of folders, and not class indices.
    """
    numbers = [int(str(index).partition(".")[0]) for index in indices]
    return sorted(numbers) == list(range(len(numbers))) or numbers == list(range(1, len(numbers) + 1))


def _in_order(indices: Sequence[object], names: Sequence[str]) -> list[str]:
    """Return `names` sorted by their `indices`, which must number the classes without a gap."""
    if not _counts_up(indices):
        raise ToposentryError(
            f"its numbers ({', '.join(map(str, indices[:4]))}, ...) are not 0 to {len(names) - 1} once each, "
            "nor do they count up from 1"
        )
    return [name for _, name in sorted(zip((float(str(index)) for index in indices), names, strict=True))]


def plain_name(label: str) -> str:
    """Return a class name without case or underscores, to match it with the same name from elsewhere."""
    return label.replace("_", " ").casefold()
