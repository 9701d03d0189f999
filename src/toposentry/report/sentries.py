"""The lines that describe a sentry: after `fit`, and for `inspect`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from toposentry.models import ModelRecipe
from toposentry.report.wording import plural
from toposentry.results import Extension, FitSummary
from toposentry.sentry.calibration import DEFAULT_ALPHA, round_up

if TYPE_CHECKING:
    from toposentry.sentry.inspection import SentryInfo

_MAX_NAMES = 20
# An extension is worth a warning if it makes the sentry less than this share as sensitive as before.
_MUCH_LOWER = 0.5


def fit_lines(summary: FitSummary, recipe: ModelRecipe, protect: Sequence[str]) -> Iterator[str]:
    """Yield the lines that say how a fit used its images, and what the user should check."""
    if summary.extension is None:
        uses = {
            "for reference": summary.reference,
            "for calibration": summary.calibration,
            "as the holdout": summary.holdout,
            "to train against as many attacked ones": summary.training,
            "not needed": summary.unused,
        }
        parts = ", ".join(f"{count:,} {use}" for use, count in uses.items() if count)
        yield f"Fitted on {sum(uses.values()):,} clean images ({parts})."
    else:
        yield from _extension_lines(summary.extension, summary.calibration)
    hidden = f", hidden layer {recipe.layers.hidden}" * bool(recipe.layers.hidden)
    yield f"Model: {recipe.source.name}, {recipe.output_summary}, {_precision(recipe)}{hidden}."
    if recipe.template is None or recipe.task == "multi-label":
        yield _reading(recipe)
    if protect:
        yield f"Only images that were pushed out of these classes will be flagged: {_listed(protect)}."
    yield from (f"Missing: {sentence}" for sentence in summary.missing)
    if summary.duplicates:
        yield f"Left out {plural(summary.duplicates, 'repeated or nearly repeated image')}."
    if summary.set_aside:
        yield f"Set aside {plural(len(summary.set_aside), 'image')} with scores as high as an attack's:"
    yield from (f"  {name}" for name in summary.set_aside)
    for name in summary.trusted:
        yield f"Copies of {name} will pass as clean, as it is common or blank. Check that image."
    if summary.accuracy is not None:
        yield f"The model's accuracy on these images: {summary.accuracy:.1%}."
    if not summary.tells_attacks:
        yield "This detector cannot tell an attack from a harmless change, so it will say altered for both."
    smallest = round_up(summary.smallest_alpha)
    caution = f" The default is {DEFAULT_ALPHA}, so add images or give scan --alpha."
    yield f"Smallest alpha supported: {smallest:g}.{caution if smallest > DEFAULT_ALPHA else ''}"


def _extension_lines(extension: Extension, calibration: int) -> Iterator[str]:
    yield (
        f"Added {plural(extension.added, 'clean image')}, for {calibration:,} in the calibration. "
        f"The old sentry flagged {extension.were_flagged:,} of them at alpha {extension.alpha:.2g}."
    )
    if extension.old_alpha < _MUCH_LOWER * extension.alpha:
        level = f"alpha {extension.old_alpha:.2g}" if extension.old_alpha else "less than its smallest alpha"
        yield (
            f"They score higher than the first images, so weak attacks will pass more often: alpha "
            f"{extension.alpha:.2g} now catches what the old sentry caught at {level}. If "
            "you added only flagged images, also add the unflagged ones that came with them."
        )


def _reading(recipe: ModelRecipe) -> str:
    """Return a sentence that says how the model's output is read, so that the user can see a mistake."""
    values = "probabilities" if recipe.probabilities else "logits"
    if recipe.task == "embedding":
        return (
            "The sentry guards the embedding, and no classes. A model such as CLIP classifies with --labels."
        )
    if recipe.task == "multi-label":
        return f"Its outputs are read as {values}, and each label is on from: {_thresholds(recipe)}."
    if recipe.thresholds:
        return f"Its output is read as {values}, and the second class is chosen from: {_thresholds(recipe)}."
    return f"Its outputs are read as {values} that choose one class. If not, give --outputs."


def inspect_rows(info: SentryInfo) -> list[tuple[str, str]]:
    """Return what `inspect` prints, as pairs of a title and a text."""
    recipe, source = info.model, info.model.source
    written = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    rows = {
        "Model": source.name + f", revision {source.revision}" * bool(source.revision),
        "Weights": f"SHA-256 {info.weights_sha256}",
        "Input": "{} x {} pixels".format(*recipe.preprocess.size),
        "Output": recipe.output_summary,
        "Labels": _listed(recipe.labels),
        "Thresholds": _thresholds(recipe) if recipe.labels else "",
        "Prompt": recipe.template or "",
        "Precision": f"{_precision(recipe)}, fitted on {info.device}",
        "Detector": info.detector,
        "Evidence": ", ".join(info.evidence),
        "Protects": _listed(info.protect),
        "Reference": "" if info.reference is None else plural(info.reference, "clean image"),
        "Calibration": plural(info.calibration, "clean image") if info.calibration else "",
        "Smallest alpha": f"{round_up(info.smallest_alpha):g}",
        "Format": f"version {info.format_version}" + f", written by {written}" * bool(written),
    }
    return [(title, text) for title, text in rows.items() if text]


def _precision(recipe: ModelRecipe) -> str:
    return recipe.precision + " with int8 views" * recipe.int8_views


def _thresholds(recipe: ModelRecipe) -> str:
    # A classifier with one output has two labels, and its threshold is that of the second.
    pairs = zip(recipe.labels[-len(recipe.thresholds) :], recipe.thresholds, strict=False)
    return _listed([f"{label} {threshold:g}" for label, threshold in pairs])


def _listed(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MAX_NAMES:,} more" * (len(names) > _MAX_NAMES)
    return ", ".join(names[:_MAX_NAMES]) + more
