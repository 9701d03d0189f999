"""Reading files, folders, arrays, tensors and data loaders as one stream of pixels."""

from toposentry.images.encoded import EncodedImage
from toposentry.images.frames import Frame
from toposentry.images.stream import Images, ImageStream

__all__ = ["EncodedImage", "Frame", "ImageStream", "Images"]
