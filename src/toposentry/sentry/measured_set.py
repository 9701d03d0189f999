"""Runs a detector's `measure` on all the images of a fit, and groups them into scenes.

A scene is a group of near copies, which counts as one image.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from toposentry.arrays import Arrays, Floats, join, take
from toposentry.detectors import (
    BatchDetector,
    Detector,
)
from toposentry.detectors.views import is_small
from toposentry.errors import ToposentryError
from toposentry.images import Frame, ImageStream
from toposentry.images.convert import to_levels
from toposentry.images.readings import is_blank
from toposentry.models import Model
from toposentry.sentry.clean_set import MIN_IMAGES, CleanLayout
from toposentry.sentry.copies import choose_radius, find_scenes, first_frames, one_per_group
from toposentry.sentry.measuring import content_digest, joined_digest, measure_stream, nothing_usable

# Scans do not flag an image that comes at least this many times, and makes up this fraction of the clean
# files.
_MIN_TRUSTED_COPIES, _MIN_TRUSTED_SHARE = 5, 0.025
# A scene that makes up this fraction of the clean files is taken to be harmless, however it scores.
_COMMON_SHARE = 0.2
# An image is in colour if a pixel's largest and smallest channel differ by this many levels on average.
_MIN_CHROMA = 10


@dataclass(frozen=True)
class _Image:
    """What the fit remembers of an image or frame.

    `content` is a hash of its pixels, and `digest` is a hash that also depends on the sentry's secret key.
    """

    path: str
    frame: int
    content: bytes
    digest: bytes
    is_blank: bool
    is_colour: bool
    storage: str
    class_index: int | None
    class_name: str | None


@dataclass(frozen=True)
class MeasuredSet:
    """All the given images and frames, with their measurements.

    Attributes:
        images: One entry per image or frame.
        arrays: The detector's measurements. An image has a row for each way to decode it (a reading).
        sketches: An 8 x 8 thumbnail of each image.
        layout: Which rows belong to which image, and which images represent the scenes.
        radius: The distance between sketches up to which two images are near copies.
    """

    images: list[_Image]
    arrays: Arrays
    sketches: Floats
    layout: CleanLayout
    radius: float

    def one_of_each_scene(self, without: Container[bytes] = ()) -> Arrays:
        """Return the measurements of one image per scene, except images whose digest is in `without`."""
        kept = [image for image in self.layout.scenes if self.images[image].digest not in without]
        return take(self.arrays, self.layout.starts[kept])


def measure_set(
    model: Model,
    detector: Detector,
    key: bytes,
    stream: ImageStream,
    radius: float | None,
    title: str,
    progress: bool,
) -> MeasuredSet:
    """Run the detector's `measure` on a whole stream, and group its images into scenes.

    `radius` is the distance between thumbnails up to which images are near copies. If it is None, it is
    chosen from the images.
    """
    parts, sketch_parts, images, counts = list[Arrays](), list[Floats](), list[_Image](), list[int]()
    for measured in measure_stream(model, detector, key, stream, title=title, progress=progress):
        if isinstance(detector, BatchDetector):
            parts.append(take(measured.arrays, measured.secret_readings()))
            counts += [1] * len(measured.frames)
        else:
            parts.append(measured.arrays)
            counts += [len(frame.readings) for frame in measured.frames]
        sketch_parts.append(measured.sketches[measured.starts])
        images += map(_remember, measured.frames, measured.digests, strict=True)
    if not parts:
        raise nothing_usable(stream)
    arrays, starts, sketches = join(parts), np.cumsum(counts) - counts, np.concatenate(sketch_parts)

    # A file is represented by its first frame.
    is_first = first_frames([image.path for image in images], [image.frame for image in images])
    files = np.flatnonzero(is_first)
    contents = [images[row].content for row in files]
    if radius is None:
        radius = choose_radius(sketches[files[np.unique(contents, return_index=True)[1]]])
    scenes = find_scenes(contents, sketches[files], arrays["predictions"][starts[files], 0].tolist(), radius)
    # Ordering by content makes the later split into reference and calibration images independent of the
    # secret key, and of the order and names of the files.
    chosen = sorted(one_per_group(scenes.tolist(), range(len(files)), contents), key=contents.__getitem__)
    if len(chosen) < min(distinct := len(set(contents)), MIN_IMAGES):
        raise ToposentryError(
            f"the {distinct:,} clean images are near copies of only {len(chosen)} scenes; give more "
            "varied ones or, if they are independent although alike, use --independent"
        )

    is_common = (np.bincount(scenes)[scenes] >= _COMMON_SHARE * len(files))[is_first.cumsum() - 1]
    copies = Counter(images[row].digest for row in files)
    min_copies = max(_MIN_TRUSTED_COPIES, _MIN_TRUSTED_SHARE * len(files))
    is_trusted = np.array([copies[image.digest] >= min_copies for image in images])
    is_harmless = is_common | is_trusted | [image.is_blank for image in images]
    # A palette can hold a grey or a small image almost exactly, so a margin for it would only help attackers.
    is_colour = (
        not is_small(model.preprocess.size) and np.mean([images[row].is_colour for row in files]) > 0.5
    )
    storages = np.array([image.storage for image in images])
    scene_of = scenes[is_first.cumsum() - 1]
    layout = CleanLayout(starts, files[chosen], scene_of, is_harmless, is_trusted, storages, bool(is_colour))
    return MeasuredSet(images, arrays, sketches, layout, radius)


def _remember(frame: Frame, digest: bytes) -> _Image:
    content = joined_digest([content_digest(pixels) for pixels in frame.readings])
    levels = to_levels(frame.pixels)
    is_colour = (
        not frame.storage and float((levels.amax(dim=0) - levels.amin(dim=0)).float().mean()) > _MIN_CHROMA
    )
    traits = is_blank(frame.pixels), is_colour, frame.storage
    return _Image(frame.path, frame.frame, content, digest, *traits, frame.class_index, frame.class_name)
