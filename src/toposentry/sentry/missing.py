"""Says what a sentry cannot do because its model's backend lacks something, or because of its fit."""

from toposentry.detectors import DefaultDetector, Detector
from toposentry.detectors.default.pasted_region import PastedRegion
from toposentry.models import Model


def missing_evidence(model: Model, detector: Detector) -> tuple[str, ...]:
    """Return one sentence for each thing that the sentry lacks, with what the user loses by it."""
    backend, is_default, sentences = model.backend, isinstance(detector, DefaultDetector), []
    if is_default and not backend.has_hidden_layers:
        sentences.append(
            "The model gives no hidden layer, so the evidence novelty is missing, and fewer unfamiliar "
            "images will be called altered."
        )
    if isinstance(detector, DefaultDetector) and any(
        kind.name == PastedRegion.name and kind.passes > 1 for kind in detector.evidence
    ):
        sentences.append(
            "The model gives no late layer of tokens, so the search for patches and words takes three passes "
            "in place of one, and finds fewer words."
        )
    if not backend.has_embedding and model.recipe.task != "embedding":
        sentences.append(
            "The model gives no embedding, so its outputs stand in, which catches fewer attacks."
        )
    if not backend.has_gradients:
        sentences.append(
            "The model gives no gradients. Scans need none, but attack and evaluate need --twin for any "
            "attack that takes them, such as pgd or patch."
        )
    if isinstance(detector, DefaultDetector) and not detector.flags_rescaled:
        sentences.append(
            "Some clean images change their class when they are resized without antialiasing, so rescaling "
            "attacks will not be flagged. Resize with antialiasing in your service."
        )
    return tuple(sentences)
