"""Reading the thresholds that a user gives for a model's labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from toposentry.errors import ToposentryError, is_number

Threshold = float | Sequence[float] | Mapping[str, float] | str
DEFAULT_THRESHOLD = 0.5
# By default, two embeddings show the same picture if their cosine similarity is at least this.
DEFAULT_SIMILARITY = 0.8


def read_thresholds(given: Threshold | None, labels: Sequence[str], default: float) -> tuple[float, ...]:
    """Return one threshold per label.

    `given` is one number for all labels, one number per label, or a mapping from some of the labels. It may
    also be the text of any of those, such as "0.7", "0.7,0.5,0.9" or "nudity=0.7,violence=0.9". A label that
    is not named gets the `default`.
    """
    parsed = _parse(given) if isinstance(given, str) else given
    if isinstance(parsed, Mapping):
        # A key that is no label may be a label's index.
        by_index = {str(index): label for index, label in enumerate(labels) if str(index) not in labels}
        named = {by_index.get(str(key), str(key)): value for key, value in parsed.items()}
        if unknown := [name for name in named if name not in labels]:
            raise ToposentryError(
                f"threshold names '{unknown[0]}', which is not a label; choose from: {', '.join(labels[:20])}"
            )
        values = [named.get(label, default) for label in labels]
    else:
        values = np.array(default if parsed is None else parsed, object).ravel().tolist()
        values *= len(labels) if len(values) == 1 else 1
    if len(values) != len(labels):
        raise ToposentryError(
            f"got {len(values)} thresholds for {len(labels)} label(s); give one for all, or one for each"
        )
    if wrong := [value for value in values if not is_number(value) or not 0 < value < 1]:
        raise ToposentryError(f"a threshold is {wrong[0]!r}; give a number between 0 and 1, such as 0.5")
    return tuple(map(float, values))


def _parse(text: str) -> list[float] | dict[str, float]:
    try:
        if "=" not in text:
            return list(map(float, text.strip("()[]").replace(",", " ").split()))
        pairs = (item.rsplit("=", 1) for item in text.split(",") if item.strip())
        return {name.strip(): float(value) for name, value in pairs}
    except ValueError:
        raise ToposentryError(
            f"threshold is '{text}'; give 0.7, one number per label as 0.7,0.5, or names as cat=0.7,dog=0.5"
        ) from None
