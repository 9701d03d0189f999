"""The sentences that explain a verdict. The terminal and the HTML page share them."""

from toposentry.results import BatchVerdict, ImageResult, Report, printable

_HEADLINES: dict[BatchVerdict, str] = {
    "attacked": "This batch holds images that look crafted to fool the model.",
    "altered": "This batch is unlike the clean images that the sentry was fitted on.",
    "clean": "No more images are flagged than is usual in a clean batch.",
    "incomplete": "Some files could not be read, so this batch cannot be called clean.",
}
NEXT_STEPS: dict[BatchVerdict, str] = {
    "attacked": "Do not trust the predictions for the flagged images, and find out who sent them.",
    "altered": "Look at the source. If it changed harmlessly, as with a new camera or codec, fit again; "
    "otherwise treat this as an attack.",
    "clean": "That does not clear each image: one weak attack among many images shows only in its own row.",
    "incomplete": "Keep those files from the model, or repair them and scan again.",
}


def headline(report: Report) -> str:
    """Return one sentence that says what the batch's verdict means."""
    if report.verdict == "clean" and report.distinct == 0:
        return "These are all images that the sentry was fitted on."
    if report.verdict == "clean" and not report.judges_images:
        return "The test finds no difference between this batch and the clean images."
    flagged = len(report.images) - report.count("clean") if report.judges_images else 0
    if report.verdict == "clean" and flagged > report.alpha * len(report.images):
        scenes = f", in {plural(report.flagged_scenes, 'scene')}" * (report.flagged_scenes < flagged)
        return (
            f"{flagged:,} of {plural(len(report.images), 'image')} {'is' if flagged == 1 else 'are'} flagged"
            f"{scenes}, which is too little evidence against the batch as a whole."
        )
    if report.verdict in ("attacked", "altered") and report.judges_images and not flagged:
        return "No single image is flagged, but together they score higher than clean images do."
    return _HEADLINES[report.verdict]


def advice(report: Report) -> str:
    """Return what the reader should do about the batch's verdict."""
    if report.verdict == "clean" and report.distinct == 0:
        return "To see the test at work, scan others."
    if report.verdict == "clean" and not report.judges_images:
        return "That does not clear each image: a few attacked ones show only to the default detector."
    if report.verdict == "altered" and not report.tells_attacks:
        return f"{report.detector} cannot tell an attack from a harmless change. {NEXT_STEPS['altered']}"
    if report.verdict == "clean" and report.too_small:
        return (
            "It is too small for the batch test to flag with this sentry, so go by each image's own "
            "verdict (--fail-on image)."
        )
    return NEXT_STEPS[report.verdict]


def tally(report: Report) -> str:
    """Return the counts of images by verdict, and the batch's p-value, as sentences."""
    total = len(report.images)
    if not report.judges_images:
        note = " Copies, near copies, further frames and images of the fit are left out."
        left_out = note if report.distinct < total else ""
        return (
            f"{plural(total, 'image')}, of which {report.detector} tests {report.distinct:,} as one "
            f"batch.{left_out} Batch p-value {report.p_value:.2g}, at alpha {report.alpha:g}."
        )
    counts = ", ".join(f"{report.count(verdict):,} {verdict}" for verdict in ("attacked", "altered", "clean"))
    repeats = f" With copies and frames grouped, they show {plural(report.distinct, 'scene')}."
    return (
        f"{plural(total, 'image')}: {counts}. At alpha {report.alpha:g}, chance alone flags about "
        f"{report.alpha * total:,.1f}.{repeats if report.distinct < total else ''} "
        f"Batch p-value {report.p_value:.2g}."
    )


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 file" or "1,200 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def image_name(image: ImageResult) -> str:
    """Return the image's printable path, with notes in brackets on a later frame or an unusual decoding."""
    notes = ", ".join(filter(None, (f"frame {image.frame}" * bool(image.frame), image.reading)))
    return printable(image.path) + (f" ({notes})" if notes else "")
