"""The two networks in the poster of Goibert et al.: a LeNet and a ResNet-18."""

from collections import OrderedDict

from torch import Tensor, nn

from toposentry.errors import ToposentryError

_WIDTH = 16


def lenet(classes: int) -> nn.Module:
    """Return an untrained LeNet for 28 x 28 grey images."""
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(1, 10, 5),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(10, 20, 5),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=nn.Linear(320, 50),
        relu3=nn.ReLU(),
        fc2=nn.Linear(50, classes),
    )
    return nn.Sequential(layers)


def resnet(classes: int) -> nn.Module:
    """Return an untrained ResNet-18 for 32 x 32 colour images.

    It has a quarter of the usual width, so that a CPU can train it.
    """
    from torchvision.models.resnet import BasicBlock

    def stage(inputs: int, outputs: int) -> nn.Module:
        stride = outputs // inputs
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        first = BasicBlock(inputs, outputs, stride, shortcut if stride > 1 else None)
        return nn.Sequential(first, BasicBlock(outputs, outputs))

    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(3, _WIDTH, 3, padding=1, bias=False),
        bn1=nn.BatchNorm2d(_WIDTH),
        relu=nn.ReLU(),
        layer1=stage(_WIDTH, _WIDTH),
        layer2=stage(_WIDTH, 2 * _WIDTH),
        layer3=stage(2 * _WIDTH, 4 * _WIDTH),
        layer4=stage(4 * _WIDTH, 8 * _WIDTH),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(8 * _WIDTH, classes),
    )
    return nn.Sequential(layers)


def is_lenet_input(images: Tensor) -> bool:
    """Return whether LeNet, and not the ResNet, takes these (N, C, H, W) images. Refuse any other shape."""
    if images.shape[1:] not in ((1, 28, 28), (3, 32, 32)):
        channels, height, width = images.shape[1:]
        raise ToposentryError(
            f"the training images are {width} x {height} with {channels} channel(s); give 28 x 28 grey ones "
            "for LeNet, or 32 x 32 colour ones for the ResNet"
        )
    return images.shape[1] == 1
