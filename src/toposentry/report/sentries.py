"""The lines that describe a sentry: after `fit`, and for `inspect`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from toposentry.detectors.default.disagreement import GOOD_AGREEMENT
from toposentry.models import ModelRecipe
from toposentry.report.wording import plural
from toposentry.results import Extension, FitSummary, SecondModelSummary
from toposentry.sentry.calibration import DEFAULT_ALPHA, round_up

if TYPE_CHECKING:
    from toposentry.sentry.inspection import SentryInfo

_MAX_NAMES = 20
# An extension is worth a warning if it makes the sentry less than this share as sensitive as before.
_MUCH_LOWER = 0.5
# Below this agreement, many attacks pass for the two models' ordinary disagreements.
_HIGH_AGREEMENT = 0.95


def fit_lines(
    summary: FitSummary, recipe: ModelRecipe, protect: Sequence[str], *, detector_is_default: bool
) -> Iterator[str]:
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
    if detector_is_default:
        yield from _second_model_lines(summary.second_model)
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
    if (exact := round_up(summary.smallest_exact_alpha)) > smallest:
        yield f"At an alpha below {exact:g}, images can be called attacked, but not altered."
        if summary.second_model is not None:
            yield f"At {smallest:g}, the second model's doubt is not enough by itself to flag an image."


def _second_model_lines(second: SecondModelSummary | None) -> Iterator[str]:
    if second is None:
        yield "There is no second model, so an attacker who has your model and knows toposentry gets through."
        return
    if second.compares == "embeddings":
        meaning = (
            f"It predicts {second.agreement:.0%} of the variance of your model's embeddings, and can dispute "
            "only attacks that move an embedding far."
        )
    else:
        meaning = f"It agrees with your model on {second.agreement:.1%} of these images, so "
        if second.agreement < GOOD_AGREEMENT:
            meaning += "it will dispute few attacks. Give more images, or a model that knows your subject."
        elif second.agreement < _HIGH_AGREEMENT:
            meaning += "it will miss attacks between classes that the two often disagree on."
        else:
            meaning += "it can dispute most changed predictions."
    yield f"Second model: {second.name}. {meaning}"
    if second.cleared:
        yield f"Scans will clear about {second.cleared:.0%} of such images after one pass of each model."
    if second.is_public:
        yield (
            "This second model is public, so an attacker who knows toposentry can fool it too. A private one "
            "is the real defence: give --second-model."
        )
    else:
        yield (
            "It can stop an attacker who knows toposentry only if they lack it, and seldom does on small "
            "images. Keep it and its name private."
        )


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
        "Second model": "" if info.second_model is None else info.second_model.source.name,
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
