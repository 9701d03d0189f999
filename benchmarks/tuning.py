"""The rivals' settings, tried on the tuning images.

    python benchmarks/tuning.py DATA

`splits.py` says what DATA holds. A stopped run resumes.
"""

from detection import summary
from pages import parse_arguments
from subjects import SUBJECTS, Subject
from toposentry.detectors import View
from toposentry.detectors.baselines.simple import FeatureSqueezing, PaddingDrift

ZOOMS = ((0.6, 0.7), (0.75, 0.85), (0.88, 0.95))
SQUEEZERS = {
    "JPEG 40": View(jpeg_quality=40),
    "2 bits": View(bits=2),
    "4 bits": View(bits=4),
    "median": View(median=3),
}
SETS = (*([name] for name in SQUEEZERS), ["JPEG 40", "2 bits"], ["4 bits", "median"], list(SQUEEZERS))


def main() -> None:
    arguments = parse_arguments(__doc__, list(SUBJECTS))
    for name in arguments.only:
        subject = Subject(name, arguments.data, arguments.cache, tuning=True)
        detectors = {
            "default": "default",
            **{f"padding {zoom}": PaddingDrift(views=[View(zoom=zoom)]) for zoom in ZOOMS},
            **{
                f"squeezing, {' + '.join(names)}": FeatureSqueezing(views=[SQUEEZERS[one] for one in names])
                for names in SETS
            },
        }
        found = subject.evaluate(detectors=detectors, attacks=subject.attacks, batch_sizes=[1], trials=2)
        table = summary(found, list(detectors), [settings.title for settings in subject.attacks])
        print(f"## {subject.title}\n\n{table.markdown()}", flush=True)


if __name__ == "__main__":
    main()
