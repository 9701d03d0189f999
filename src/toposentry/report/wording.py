"""The words for each verdict, reason and measurement. The terminal and the HTML page share them."""

from typing import NamedTuple

from toposentry.results import AlarmKind, ImageResult, printable


class Reason(NamedTuple):
    """Why an image was flagged, as a few words for a list and as an explanation for its card."""

    label: str
    explanation: str


class CardWords(NamedTuple):
    """What a flagged image is called, and what the reviewer should do about it.

    `advice_without_label` is for a model that gives only an embedding, whose answer a reviewer cannot check.
    """

    title: str
    advice: str
    advice_without_label: str


# The keys are the values of `ImageResult.reason`.
REASONS = {
    "perturbed": Reason(
        "Changes with small edits",
        "A harmless edit, such as a slight crop, changes what the model sees in it far more than is usual.",
    ),
    "disputed": Reason("A second model disagrees", "A second, separate model sees something else in it."),
    "rescaled": Reason(
        "Hides a second picture",
        "The file looks like one picture, and turns into another when some programs shrink it. The model's "
        "answer is for the hidden picture.",
    ),
    "pasted": Reason(
        "One small part decides",
        "The model's answer hangs on one small part of the picture, such as a sticker or written words. With "
        "that part covered, the model sees something else.",
    ),
    "noisy": Reason(
        "Covered in coloured noise",
        "Fine coloured speckles cover it. A poor camera can cause that, and so can an attack.",
    ),
    "unfamiliar": Reason(
        "Unlike your usual images",
        "It differs from the clean images, as one with a new subject, camera or filter would.",
    ),
    "too-stable": Reason(
        "Unnaturally steady",
        "Harmless edits change what the model sees in it less than is natural. Very plain images do this, "
        "and so do some made to avoid detection.",
    ),
    "unusual": Reason("Unusual score", "The detector rates it as more suspicious than most clean images."),
}
# The keys are an image's verdict and the certainty of its flag.
CARD_WORDS = {
    ("attacked", "beyond doubt"): CardWords(
        "Attacked",
        "Hold it back, and find out who sent it.",
        "Hold it back, ignore what the model matched it with, and find out who sent it.",
    ),
    ("attacked", "unlikely to be chance"): CardWords(
        "Probably attacked",
        "Hold it back. If the model got it wrong, find out who sent it.",
        "Hold it back, and ignore what the model matched it with.",
    ),
    ("attacked", "may be chance"): CardWords(
        "Possibly attacked",
        "Look at it. Hold it back only if the model got it wrong.",
        "Look at it, and check what the model matched it with.",
    ),
    ("altered", "unlikely to be chance"): CardWords(
        "Altered", "Check that the model got it right.", "Check what the model matched it with."
    ),
    ("altered", "may be chance"): CardWords(
        "Possibly altered", "Check that the model got it right.", "Check what the model matched it with."
    ),
}
# The keys are those of `ImageResult.evidence`. A kind that is not here is shown without an explanation.
EVIDENCE = {
    "view_insertion": "How far the image lies from its edited copies, as the model sees them.",
    "prediction_change": "How much the model's answer differs on the edited copies.",
    "label_drop": "How much less sure the model is of a label on the edited copies.",
    "label_flip": "How clearly the edited copies reverse the model's decision on a label.",
    "confidence_drop": "How much less sure the model is on the edited copies.",
    "view_agreement": "How much two different edits change what the model sees in the same way.",
    "second_opinion": "How strongly a simple classifier of the pixels disagrees.",
    "embedding_opinion": "How far the model's view of it is from an estimate made from its pixels.",
    "disagreement": "How strongly the second model disputes the model's answer.",
    "pasted_region": "How much the model's answer changes when the part that stands out most is covered.",
    "close_call": "How nearly the model chose another answer.",
    "salience": "How much one small part of it stands out.",
    "plain_ground": "How much of it is plain background.",
    "colour_noise": "How much fine coloured noise its smoothest parts have.",
    "novelty": "How unlike the clean images it is, inside the model.",
    "stability": "How little the edits change what the model sees.",
}
ALARM_ADVICE: dict[AlarmKind, str] = {
    "probing": "Someone is sending many slightly different copies of this picture, as if searching for one "
    "that fools the model. Find out who, and stop answering them.",
    "attacked": "Do not trust the predictions for the flagged images, and find out who sent them.",
    "altered": "Look at the source. If it changed harmlessly, as with a new camera or codec, fit again; "
    "otherwise treat this as an attack.",
}


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 file" or "1,200 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def image_name(image: ImageResult) -> str:
    """Return the image's printable path, with notes in brackets on a later frame or an unusual decoding."""
    notes = ", ".join(filter(None, (f"frame {image.frame}" * bool(image.frame), image.reading)))
    return printable(image.path) + (f" ({notes})" if notes else "")
