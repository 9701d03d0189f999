"""Anything a user brings, to pixels."""

from toposentry.images.frames import Frame
from toposentry.images.stream import Images, ImageStream

__all__ = ["Frame", "ImageStream", "Images"]
