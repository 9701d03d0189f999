"""Exporting the tests' networks, as users do."""

import warnings

import torch
from torch.export import Dim


def export_onnx(network, path, shape, *, is_dynamic=True, dtype=torch.float32, dynamo=False, **options):
    """Export with the TorchScript-based exporter by default, which is the quicker one."""
    if is_dynamic and dynamo:
        options["dynamic_shapes"] = ({0: Dim.AUTO},)
    elif is_dynamic:
        options["dynamic_axes"] = {"images": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        example = torch.zeros(shape, dtype=dtype)
        torch.onnx.export(
            network.eval(), (example,), path, input_names=["images"], dynamo=dynamo, verbose=False, **options
        )
    return path


def export_program(network, shape, *, is_dynamic=True, dtype=torch.float32):
    shapes = ({0: Dim.AUTO},) if is_dynamic else None
    return torch.export.export(network, (torch.zeros(shape, dtype=dtype),), dynamic_shapes=shapes)


def export_pt2(network, path, shape, **options):
    torch.export.save(export_program(network.eval(), shape, **options), path)
    return path


class Around(torch.nn.Module):
    """A network with a function before it and one after it."""

    def __init__(self, network, before=None, after=None):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, inputs):
        outputs = self.network(self.before(inputs) if self.before else inputs)
        return self.after(outputs) if self.after else outputs


def assert_same_features(model, original, pixels, tolerance=1e-4, parts=("outputs", "embedding", "hidden")):
    with torch.no_grad():
        found, expected = model(pixels), original(pixels)
    for part in parts:
        scale = float(getattr(expected, part).abs().max())
        torch.testing.assert_close(
            getattr(found, part), getattr(expected, part), atol=tolerance * scale, rtol=0
        )
