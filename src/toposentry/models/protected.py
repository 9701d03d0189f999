"""The classes that a user protects: those out of which an image must not be pushed, such as "unsafe"."""

from collections.abc import Iterable
from difflib import get_close_matches

from toposentry.errors import ToposentryError
from toposentry.models.recipe import ModelRecipe

Protect = str | int | Iterable[str | int] | None


def protected_classes(recipe: ModelRecipe, given: Protect) -> tuple[int, ...]:
    """Return the sorted indices of the classes that `given` names, by name or by index.

    A name that several classes share means all of them.
    """
    names = (
        []
        if given is None
        else list(given)
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [given]
    )
    if names and recipe.task == "embedding":
        raise ToposentryError("a model that gives only an embedding has no class to protect; leave that out")
    labels = recipe.labels
    chosen = {label for name in names for label in _labels_named(labels, name)}
    if names and recipe.task == "single-label" and chosen == set(labels):
        raise ToposentryError("every class is protected, so no image could be pushed out of them; name fewer")
    return tuple(index for index, label in enumerate(labels) if label in chosen)


def _labels_named(labels: tuple[str, ...], name: str | int) -> list[str]:
    text = str(name).strip()
    if isinstance(name, str) and text in labels:
        return [text]
    if text.isdecimal() and int(text) < len(labels):
        return [labels[int(text)]]
    if found := [label for label in labels if label.casefold() == text.casefold()]:
        return found
    # The commands' other options list their values with commas, but a class's own name may have one too.
    if "," in text and text.strip(", "):
        return [label for part in text.split(",") if part.strip() for label in _labels_named(labels, part)]
    close = ", ".join(get_close_matches(text, dict.fromkeys(labels), n=5, cutoff=0))
    raise ToposentryError(
        f"cannot protect '{text}', which is none of the model's classes; the closest are {close}"
    )
