import dataclasses
from collections import namedtuple

import numpy as np
import onnxruntime
import pytest
import torch

from exports import export_onnx
from helpers import noise_images, tiny_network
from toposentry import ToposentryError, wrap

NETWORK = tiny_network().eval()
OPTIONS = {"size": 16, "mean": [0.5] * 3, "std": [0.25] * 3}
PIXELS = torch.from_numpy(noise_images(5)).permute(0, 3, 1, 2) / 255
LOGITS = NETWORK((PIXELS - 0.5) / 0.25).detach()
Pair = namedtuple("Pair", "label scores")
Result = dataclasses.make_dataclass("Result", ["label", "scores"])


def one_image_only(inputs):
    (image,) = inputs
    return NETWORK(image[None])[0].numpy()


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda inputs: NETWORK(inputs), {}),
        (lambda inputs: NETWORK(inputs).squeeze(), {}),
        (lambda inputs: NETWORK(inputs.mul_(2) / 2).double().numpy(), {}),
        (lambda inputs: NETWORK(inputs).tolist(), {}),
        (lambda inputs: [NETWORK(inputs).numpy()], {}),
        (lambda inputs: list(NETWORK(inputs).numpy()), {}),
        (lambda inputs: [{"scores": row, "name": "cat"} for row in NETWORK(inputs).tolist()], {}),
        (lambda inputs: (inputs.mean((2, 3)), NETWORK(inputs).numpy()), {"output": -1}),
        (lambda inputs: {"names": ["cat"] * len(inputs), "scores": NETWORK(inputs).numpy()}, {}),
        (lambda inputs: Pair(NETWORK(inputs).argmax(1), NETWORK(inputs).numpy()), {"output": "scores"}),
        (lambda inputs: Result(NETWORK(inputs).argmax(1), NETWORK(inputs).numpy()), {}),
        (one_image_only, {"outputs": "logits"}),
    ],
)
def test_each_form_of_result_is_read(function, options):
    model = wrap(function, **OPTIONS, **options)
    # Four images are as many as the classes, and one has no batch axis after `squeeze`.
    for count in (1, 4, 5):
        torch.testing.assert_close(model(PIXELS[:count]).logits, LOGITS[:count])


def test_it_gets_normalised_float32_images_that_numpy_accepts():
    def remember(inputs):
        seen.append(np.asarray(inputs))
        return seen[-1].mean((2, 3))

    seen = []
    wrap(remember, outputs="logits", **OPTIONS)((PIXELS * 255).round().byte())
    assert seen[-1].dtype == np.float32
    np.testing.assert_allclose(seen[-1], (PIXELS - 0.5) / 0.25, atol=1e-6)


def test_what_the_output_means_is_inferred_only_beyond_doubt():
    def means(inputs):
        return np.asarray(inputs).mean((2, 3))

    assert wrap(
        lambda inputs: torch.tensor(means(inputs)).softmax(1).tolist(), **OPTIONS
    ).recipe.probabilities
    for function in (means, lambda inputs: 1 / (1 + np.exp(-means(inputs)))):
        with pytest.raises(ToposentryError, match="--outputs"):
            wrap(function, **OPTIONS)


def test_an_image_gets_the_same_output_in_any_batch():
    model = wrap(lambda inputs: NETWORK(inputs / inputs.std()), outputs="logits", **OPTIONS)
    expected = torch.cat([NETWORK(image[None] / image.std()) for image in (PIXELS - 0.5) / 0.25])
    torch.testing.assert_close(model(PIXELS).logits, expected)


def test_gradients_are_declared_only_if_they_reach_the_images():
    assert wrap(lambda inputs: NETWORK(inputs), **OPTIONS).backend.has_gradients
    assert not wrap(lambda inputs: NETWORK(inputs.detach()), **OPTIONS).backend.has_gradients


def test_a_session_gets_a_fix_that_works(tmp_path):
    path = export_onnx(NETWORK, tmp_path / "net.onnx", (1, 3, 16, 16), is_dynamic=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    with pytest.raises(ToposentryError, match=r"load_model, or wrap lambda images: session\.run"):
        wrap(session, **OPTIONS)
    model = wrap(lambda images: session.run(None, {"images": images.numpy()}), outputs="logits", **OPTIONS)
    torch.testing.assert_close(model(PIXELS).logits, LOGITS)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda inputs: ["cat"] * len(inputs), {}, "holds no numbers"),
        (lambda inputs: None, {}, "holds no numbers"),
        (lambda inputs: NETWORK(inputs).argmax(1), {}, "a vector per image"),
        (lambda inputs: NETWORK(inputs), {"mean": 0.5, "std": 0.25}, "one value per channel"),
        (lambda inputs: NETWORK(inputs), {"size": None}, "give --size, or size="),
        (lambda inputs: {"scores": NETWORK(inputs)}, {"hidden": "early"}, "no 'early', only scores"),
        (lambda inputs: (NETWORK(inputs), NETWORK(-inputs)), {}, "--output KEY_OR_INDEX"),
        ("net.onnx", {}, "load_model"),
    ],
)
def test_mistakes_are_named(function, options, message):
    with pytest.raises(ToposentryError, match=message):
        wrap(function, **OPTIONS | options)
