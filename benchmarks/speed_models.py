"""`scan` and PGD on CLIP ViT-B/32, beside the stack that a user would otherwise assemble."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import foolbox
import numpy as np
import open_clip
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from torch.nn.functional import normalize

import peers
import splits
import tiny
from timing import Pair
from tiny import sized
from toposentry import Model, Sentry, attack, load_model
from toposentry.compute.hardware import has_native_bfloat16
from toposentry.demo.photographs import MODEL, random_crops
from toposentry.detectors import BatchDetector
from toposentry.detectors.views import PAD
from toposentry.images.convert import to_pil
from toposentry.models.loaders.second_models import default_name
from toposentry.sentry.reference import fit_reference

LABELS = [
    "astronaut",
    "cat",
    "cup of coffee",
    "rocket",
    "motorcycle",
    "galaxy",
    "retina",
    "dog",
    "car",
    "tree",
]
FILES, GROUP, FITTED, ATTACKED = sized((300, 100, 400, 16), (10, 10, 110, 2))
HOLDOUT, REFERENCE, PERMUTATIONS = sized((3_000, 1_000, 999), (40, 40, 9))


def save_photographs(folder: Path, count: int) -> list[Path]:
    folder.mkdir(exist_ok=True)
    for number, crop in enumerate(random_crops(count)[0]):
        Image.fromarray(crop).save(folder / f"{number:05}.jpg", quality=90)
    return sorted(folder.iterdir())


def photographs(folder: Path, data: Path | None, count: int) -> tuple[list[Path], list[str]]:
    """Return JPEG files of 224 pixels a side with their class names: Imagenette's, or else built-in crops."""
    if data is None:
        return save_photographs(folder / "photographs", count)[:count], LABELS
    dataset, paths = (
        splits.dataset(data, "imagenette"),
        [folder / f"imagenette-{row}.jpg" for row in range(count)],
    )
    for path, (_, pixels) in zip(paths, dataset.read(range(count), torch.clone), strict=True):
        ImageOps.fit(to_pil(pixels).convert("RGB"), (224, 224)).save(path, quality=90)
    return paths, list(dataset.classes)


def read_pixels(paths: list[Path]) -> torch.Tensor:
    return torch.stack([torch.tensor(np.array(Image.open(path))) for path in paths]).permute(0, 3, 1, 2)


def load_second(model: Model) -> Model:
    return tiny.load_second_model(default_name(model), model)


def export_onnx(network: torch.nn.Module, inputs: torch.Tensor, path: Path) -> Path:
    with warnings.catch_warnings(action="ignore"):
        axes = {"images": {0: "batch"}}
        torch.onnx.export(
            network, (inputs[:2],), path, input_names=["images"], dynamic_axes=axes, dynamo=False
        )
    return path


def padding_drift(model: Model, file: Path, paths: list[Path]) -> torch.Tensor:
    """The cheapest rival: how far the embedding moves when the image shrinks, with two passes on OpenVINO."""
    pixels = model.preprocess.conform(read_pixels(paths))
    both = torch.cat([pixels, torch.stack([PAD(image, b"") for image in pixels])])
    embeddings = peers.call("run_openvino", str(file), model.preprocess.normalise(both).contiguous())
    return 1 - torch.cosine_similarity(*embeddings.chunk(2))


def checkpoint_folder() -> Path:
    """Return the folder that `load_model` takes CLIP from."""
    return (
        Path(MODEL) if Path(MODEL).is_dir() else Path(hf_hub_download(MODEL, "open_clip_config.json")).parent
    )


class PeerStack(torch.nn.Module):
    """open_clip, torch-topological's features, and an MMD test whose permutations are one matrix product."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        clip, self.transform = open_clip.create_model_from_pretrained(f"local-dir:{checkpoint_folder()}")
        self.visual, self.dtype, self.device = clip.visual.to(model.device, dtype), dtype, model.device
        self.vectors = model.class_vectors
        self.eval().requires_grad_(False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return normalize(self.visual(inputs.to(self.dtype)).float()) @ self.vectors.T

    @torch.no_grad()
    def embed(self, paths: list[Path]) -> torch.Tensor:
        inputs = torch.stack([self.transform(Image.open(path)) for path in paths])
        parts = [self.visual(part.to(self.device, self.dtype)) for part in inputs.split(50)]
        return normalize(torch.cat(parts).float()).cpu()

    def fit(self, clean: torch.Tensor) -> None:
        self.holdout, self.reference = clean.split([HOLDOUT, REFERENCE])
        self.reference_features = self.features(self.reference)

    def features(self, embeddings: torch.Tensor) -> torch.Tensor:
        points = torch.cat([embeddings, self.holdout])
        return peers.call("loss_and_gradient", points, normalize(self.vectors.cpu()), 0)[1][: len(embeddings)]

    def scan(self, paths: list[Path]) -> float:
        embeddings = self.embed(paths)
        spaces = (self.reference, embeddings), (self.reference_features, self.features(embeddings))
        squared = [torch.cdist(*[torch.cat(pair)] * 2).square() for pair in spaces]
        base, guide = ((-matrix / (2 * matrix.median())).exp() for matrix in squared)
        weights = torch.cat(
            [torch.full([REFERENCE], 1 / REFERENCE), torch.full([len(paths)], -1 / len(paths))]
        )
        signs = torch.stack([weights, *(weights[torch.randperm(len(weights))] for _ in range(PERMUTATIONS))])
        statistics = (signs @ ((0.9 * guide + 0.1) * base) * signs).sum(dim=1)
        return float((statistics >= statistics[0]).float().mean())


def full_size_tpsammd(model: Model, paths: list[Path], clean: torch.Tensor) -> Sentry:
    """With the peer's holdout and reference, which would take minutes to embed."""
    sentry = Sentry(model, "tpsammd").fit(paths)
    detector = sentry.fitted.detector
    assert isinstance(detector, BatchDetector)
    measured = {"embeddings": clean.numpy(), "predictions": np.zeros((len(clean), 1), int)}
    reference, sizes = fit_reference(detector, measured, None, model.class_vectors.cpu().numpy(), 0)
    assert list(sizes) == [HOLDOUT, 0, REFERENCE]
    sentry.fitted.calibration.sample.update(reference.sample)
    return sentry


def pgd_pair(
    model: Model, peer: PeerStack, paths: list[Path], title: str, target: float | None
) -> Iterator[Pair]:
    pixels = model.preprocess.conform(read_pixels(paths))
    preprocessing = {"mean": model.preprocess.mean, "std": model.preprocess.std, "axis": -3}
    wrapped = foolbox.PyTorchModel(peer, (0, 1), model.device, preprocessing)
    theirs, ours = list[bool](), list[bool]()

    def run_peer(rows: slice) -> None:
        images = (pixels[rows] / 255).to(model.device).contiguous()
        pgd = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10)
        theirs.extend(pgd(wrapped, images, wrapped(images).argmax(dim=1), epsilons=4 / 255)[2].tolist())

    def run_own(rows: slice) -> None:
        ours.extend(result.success for result in attack(model, pixels[rows], eps="4/255", steps=10))

    attack(model, pixels[:2], steps=1)
    halves = slice(len(paths) // 2), slice(len(paths) // 2, None)
    yield Pair(title, *([partial(run, rows) for rows in halves] for run in (run_peer, run_own)), target)
    assert np.mean(ours) >= np.mean(theirs), (
        f"our attack fooled {np.mean(ours)}, and the peer's {np.mean(theirs)}"
    )


def pairs(folder: Path, data: Path | None, device: str) -> Iterator[Pair]:
    paths, labels = photographs(folder, data, FITTED + FILES)
    fitted, files = paths[:FITTED], paths[FITTED:]
    model = load_model(MODEL, labels=labels, device=device)
    default = Sentry(model, second_model=load_second(model)).fit(fitted)
    fitted, is_native = fitted[:110], has_native_bfloat16(model.device)
    with torch.no_grad():
        known = model(read_pixels(fitted)).embedding.cpu()
    # Mixtures of real embeddings stand in for 6,000 clean images. The times do not depend on their values.
    mixtures = torch.distributions.Dirichlet(torch.full([len(fitted)], 0.02)).sample([2 * HOLDOUT])
    clean = normalize(mixtures @ known + 0.01 * torch.randn(2 * HOLDOUT, known.shape[1]))
    tpsammd = full_size_tpsammd(model, fitted, clean)

    for dtype in (torch.bfloat16, torch.float32)[not is_native :]:
        peer, is_usual = PeerStack(model, dtype), dtype == torch.float32
        assert (peer.embed(fitted[:16]) - known[:16]).norm(dim=1).max() < 0.1
        peer.fit(clean[: HOLDOUT + REFERENCE])
        groups = [files[start : start + GROUP] for start in range(0, FILES, GROUP)]
        is_mixed = is_usual and is_native
        precision = "Peer in float32, toposentry in bfloat16" if is_mixed else f"Both in {str(dtype)[6:]}"
        note, targets = (
            f": {precision[0].lower()}{precision[1:]}",
            (3, 5, 3) if is_mixed else (1 if is_usual else None, None, None),
        )
        # A shared machine's speed drifts, so the rows with a target take the mean of several rounds.
        rounds = sized(3, 1) if is_mixed else 1
        scans = [partial(peer.scan, group) for group in groups]
        scan, headline = partial(default.scan, files), precision if device == "cpu" else None
        yield Pair(f"Default `scan`, {FILES} files{note}", scans, scan, targets[0], rounds, headline)
        own = [partial(tpsammd.scan, group) for group in groups]
        yield Pair(f"`scan` with `tpsammd`, {GROUP} at a time{note}", scans, own, targets[1], rounds)
        yield from pgd_pair(model, peer, files[:ATTACKED], f"PGD-10, {ATTACKED} images{note}", targets[2])

    if device == "cpu":
        file = export_onnx(peer.visual, model.probe_inputs(), folder / "clip.onnx")
        assert (
            normalize(
                peers.call(
                    "run_openvino", str(file), model.backend.inputs(read_pixels(fitted[:4]), model.preprocess)
                )
            )
            - known[:4]
        ).norm(dim=1).max() < 0.1
        drifts = [partial(padding_drift, model, file, group) for group in groups]
        title = f"Default `scan` beside padding drift on OpenVINO, both in {model.recipe.precision}"
        yield Pair(title, drifts, partial(default.scan, files), 1.25)
