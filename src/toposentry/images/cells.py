"""Finding the image files in the cells of an Arrow table. This module needs the extra `parquet`."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from toposentry.errors import ToposentryError
from toposentry.images.fields import MAX_DIGEST_BYTES, NO_IMAGE, is_image_key, is_note

_PATH_ONLY = "it holds only a path or URL, which is not followed; store the image's bytes in the table"


def image_columns(schema: Any) -> list[str]:
    """Return the names of the columns that hold bytes, at any depth of lists and structs.

    Raise an error if images may be stored in another form, because they would go unscanned.
    """
    if len(set(schema.names)) < len(schema.names):
        raise ToposentryError("two of its columns have one name; rename one")
    columns = [field.name for field in schema if _holds_bytes(field.type)]
    for field in schema:
        if field.name in columns or pa.types.is_boolean(field.type):
            continue
        # Beside an image column, lists of numbers are usually boxes or embeddings, and text is a file name.
        signs = is_image_key(field.name), _has_number_lists(field.type)
        if all(signs) if columns else any(signs):
            raise ToposentryError(
                f"its column '{field.name}' may hold images as numbers, text or paths, which are not read; "
                "store the bytes of image files in it"
            )
    return columns


def is_one_file(kind: Any) -> bool:
    """Return whether a cell of this type, which holds bytes, has room for only one file."""
    return not _plain(kind).num_fields or _is_stored_image(kind)


def files_in(cell: Any, place: str, is_image: bool) -> Iterator[tuple[str, bytes | str]]:
    """Yield the place of each image file in a cell, with its bytes or with the reason why it has none.

    `is_image` says that the cell is meant to hold images. Otherwise nulls, text and digests are passed over.
    """
    if not cell.is_valid:
        if is_image or _is_stored_image(cell.type):
            yield place, NO_IMAGE
    elif isinstance(cell, pa.DictionaryScalar | pa.ExtensionScalar):
        yield from files_in(cell.value, place, is_image)
    elif _is_stored_image(cell.type):
        if not cell["bytes"].is_valid and cell["path"].is_valid:
            yield place, _PATH_ONLY
        else:
            yield from files_in(cell["bytes"], place, is_image=True)
    elif isinstance(cell, pa.StructScalar):
        for index, field in enumerate(cell.type):
            if _holds_bytes(field.type):
                yield from files_in(
                    cell[index], f"{place}.{field.name}", is_image or is_image_key(field.name)
                )
    elif cell.type.num_fields:
        for index, item in enumerate(cell.values):
            yield from files_in(item, f"{place}[{index}]", is_image)
    elif is_image or not is_note(cell.as_py()):
        yield place, cell.as_py()


def _plain(kind: Any) -> Any:
    """Return the type in which an extension type or a dictionary keeps its values."""
    kind = getattr(kind, "storage_type", kind)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _leaves(kind: Any, in_list: bool = False) -> Iterator[tuple[Any, bool]]:
    """Yield each type inside `kind` that has no fields, and whether it lies in a list."""
    if not (kind := _plain(kind)).num_fields:
        yield kind, in_list
    for index in range(kind.num_fields):
        yield from _leaves(kind.field(index).type, in_list or not pa.types.is_struct(kind))


def _has_number_lists(kind: Any) -> bool:
    return any(in_list and pa.types.is_primitive(leaf) for leaf, in_list in _leaves(kind))


def _holds_bytes(kind: Any) -> bool:
    return any(
        leaf in (pa.binary(), pa.large_binary(), pa.binary_view())
        or (pa.types.is_fixed_size_binary(leaf) and leaf.byte_width > MAX_DIGEST_BYTES)
        for leaf, _ in _leaves(kind)
    )


def _is_stored_image(kind: Any) -> bool:
    """Return whether `kind` is the struct in which Hugging Face stores an image."""
    if not pa.types.is_struct(kind) or sorted(kind.names) != ["bytes", "path"]:
        return False
    content, path = kind.field("bytes").type, kind.field("path").type
    return _holds_bytes(content) and not content.num_fields and not _holds_bytes(path)
