"""The model and the images that a demo runs on."""

from dataclasses import dataclass

from toposentry.arrays import Array, Integers
from toposentry.models import Model


@dataclass(frozen=True)
class DemoSetup:
    """A model, images for it, and a budget to attack them with.

    Attributes:
        model: The model to guard.
        images: uint8 images of shape (N, H, W, C), in random order.
        labels: The index of each image's true class.
        eps: The most that an attack may change a pixel value, such as "4/255". It is enough to fool the
            model.
        scan_options: The options that the `scan` command needs to load the model again.
        batch_size: The number of images in each of the two batches that are scanned.
        spare: The number of images to set aside for attacks other than PGD. With none, those are left out.
    """

    model: Model
    images: Array
    labels: Integers
    eps: str
    scan_options: str = ""
    batch_size: int = 24
    spare: int = 0
