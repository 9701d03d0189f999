"""A scan's report as a reviewer needs it: the images in order of severity, and what to do about them."""

from collections import Counter
from dataclasses import dataclass

from toposentry.report.certainty import Certainty, certainties
from toposentry.report.wording import CARD_WORDS, REASONS, CardWords, Reason, plural
from toposentry.results import BatchVerdict, ImageResult, Report, printable, suspicion


@dataclass(frozen=True)
class Finding:
    """One image, with its position in `Report.images` and the certainty of its flag, if it has one."""

    index: int
    image: ImageResult
    certainty: Certainty | None

    @property
    def reason(self) -> Reason:
        """Why the image was flagged. A reason that the table lacks is described as `unusual` is."""
        return REASONS.get(str(self.image.reason), REASONS["unusual"])

    @property
    def words(self) -> CardWords:
        """The title and the advice for a flagged image."""
        return CARD_WORDS[str(self.image.verdict), str(self.certainty)]


class Review:
    """The sentences that open the HTML page and the terminal's summary.

    Attributes:
        report: The scan's report.
        findings: Every image, most suspicious first.
        flagged: The findings that are `attacked` or `altered`.
        firm: For each verdict, the number of flags that are not put down to chance.
    """

    def __init__(self, report: Report) -> None:
        self.report = report
        findings = map(Finding, range(len(report.images)), report.images, certainties(report), strict=True)
        self.findings = sorted(findings, key=lambda finding: suspicion(finding.image))
        self.flagged = [finding for finding in self.findings if finding.certainty]
        firm = (finding for finding in self.flagged if finding.certainty != "may be chance")
        self.firm = Counter(finding.image.verdict for finding in firm)

    @property
    def tone(self) -> BatchVerdict | None:
        """The verdict whose colour the summary takes. It is `clean` only if there is nothing to do."""
        report = self.report
        if self.firm["attacked"]:
            return "attacked"
        if report.verdict == "clean" and (self.flagged or not report.images):
            return None
        return report.verdict

    def title(self) -> str:
        """Return how many images need a look, and how many files could not be read."""
        report, count = self.report, len(self.flagged)
        if not report.images:
            title = "No image was scanned"
        elif count:
            title = f"{count:,} of {plural(len(report.images), 'image')} {'need' + 's' * (count == 1)} a look"
        elif report.verdict in ("attacked", "altered"):
            title = f"This batch of {plural(len(report.images), 'image')} needs a look as a whole"
        elif report.judges_images:
            title = "No image needs a look" if not report.unreadable else "No scanned image needs a look"
        else:
            title = f"This batch of {plural(len(report.images), 'image')} shows nothing unusual"
        return title + f", and {plural(len(report.unreadable), 'file')} could not be read" * bool(
            report.unreadable
        )

    def headline(self) -> str:
        """Return what the scan found in the batch as a whole."""
        report, count = self.report, len(self.flagged)
        if not report.images:
            return "Nothing was checked, so nothing here is known to be safe."
        if report.verdict in ("attacked", "altered") and report.judges_images and not count:
            return "No single image stands out, but together they are more suspicious than clean images are."
        if report.verdict == "attacked":
            return "This batch holds images that look crafted to fool the model."
        if certain := self.firm["attacked"]:
            return f"{plural(certain, 'image')} {'look' + 's' * (certain == 1)} crafted to fool the model."
        if report.verdict == "altered":
            return "This batch is unlike the clean images that toposentry learnt from."
        if report.distinct == 0:
            return "These are all images that toposentry learnt from, so there was nothing to test."
        if not report.judges_images:
            return "The test finds no difference between this batch and the clean images."
        if not count:
            return "The scan found no sign of an attack in the images that it read."
        if report.too_small:
            return "The batch is too small to judge as a whole, so go by each image's own verdict."
        if count <= report.alpha * len(report.images):
            return "There is no sign of an attack: chance alone flags about that many in a batch this size."
        copies = f" With copies grouped, they show {plural(report.flagged_scenes, 'scene')}."
        return (
            "That is too little evidence of an attack, because clean images are also flagged by chance."
            + copies * (report.flagged_scenes < count)
        )

    def steps(self) -> list[str]:
        """Return what the reader should do, most urgent first."""
        report, steps = self.report, []
        if count := self.firm["attacked"]:
            firm = (one for one in self.flagged if one.certainty != "may be chance")
            marks = dict.fromkeys(one.words.title.lower() for one in firm if one.image.verdict == "attacked")
            steps.append(
                f"Hold back {_the(count, 'image')} marked as {' or '.join(marks)}. Do not trust the model on "
                f"{_them(count)}, and find out who sent {_them(count)}."
            )
        elif report.verdict == "attacked":
            steps.append("Do not trust the model on this batch, and find out where the batch came from.")
        if count := len(report.unreadable):
            steps.append(
                f"Keep {_the(count, 'unreadable file')} away from the model, or repair {_them(count)} "
                "and scan again."
            )
        if report.verdict == "altered" or self.firm["altered"]:
            subject = "these images" if report.verdict == "altered" else "the altered images"
            unable = " This detector cannot tell an attack from a harmless change." * (
                not report.tells_attacks
            )
            steps.append(
                f"Ask whether the source of {subject} has changed, as with a new camera or app. If it has, "
                f"have toposentry fitted again. If not, treat them as an attack.{unable}"
            )
        if count := len(self.flagged) - self.firm.total():
            steps.append(
                f"Look at {_the(count, 'image')} whose flag may be chance. Act only where the model got it "
                "wrong."
            )
        if not report.images and not steps:
            steps.append("Check that the scan was given the right folder or files.")
        return steps or ["Nothing. Use the model's answers as usual."]

    def limits(self) -> list[str]:
        """Return what the scan did not look at, which the reader might otherwise take to be cleared."""
        report, limits = self.report, []
        if report.protect:
            classes = " or ".join(f'"{printable(name)}"' for name in report.protect)
            limits.append(
                f"This scan looks only for attacks that stop the model from answering {classes}. It does not "
                "look for other attacks."
            )
        if report.images and not report.judges_images:
            limits.append("This detector judges only whole batches, so it can miss a few attacked images.")
        return limits

    def tally(self) -> str:
        """Return the counts by verdict and the batch's p-value, for a reader who knows the method."""
        report, total = self.report, len(self.report.images)
        if not report.judges_images:
            note = " Copies, near copies, further frames and images of the fit are left out."
            return (
                f"{plural(total, 'image')}, of which {printable(report.detector)} tests {report.distinct:,} "
                f"as one batch.{note * (report.distinct < total)} Batch p-value {report.p_value:.2g}, at "
                f"alpha {report.alpha:g}."
            )
        counts = ", ".join(f"{report.count(name):,} {name}" for name in ("attacked", "altered", "clean"))
        repeats = f" With copies and frames grouped, they show {plural(report.distinct, 'scene')}."
        return (
            f"{plural(total, 'image')}: {counts}. At alpha {report.alpha:g}, chance alone flags about "
            f"{report.alpha * total:,.1f}.{repeats * (report.distinct < total)} "
            f"Batch p-value {report.p_value:.2g}."
        )


def _the(count: int, noun: str) -> str:
    return f"the {noun if count == 1 else plural(count, noun)}"


def _them(count: int) -> str:
    return "it" if count == 1 else "them"
