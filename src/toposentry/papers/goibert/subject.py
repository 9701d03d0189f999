"""Trains the network for the experiments of Goibert et al., and scores images with their detectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from toposentry.arrays import Arrays, Floats, take
from toposentry.detectors import IMAGE_DETECTORS
from toposentry.detectors.baselines.graphs import GraphDetector
from toposentry.errors import ToposentryError
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.datasets import Dataset
from toposentry.evaluation.scoring import measure_group
from toposentry.evaluation.study import Splits, Study
from toposentry.graphs.selection import check_selection
from toposentry.images.convert import to_levels
from toposentry.papers.goibert.networks import is_lenet_input
from toposentry.papers.goibert.training import Trainer
from toposentry.sentry.clean_set import split

# A form of a detector is its name together with its settings.
Form = tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Subject:
    """A trained network, with the images that it is tested on.

    Attributes:
        trainer: What trained the network. It can also rebuild the initial weights.
        study: The network on its test images.
        edges: The arguments of `induced_graph` that the poster uses for this network.
    """

    trainer: Trainer
    study: Study
    edges: Mapping[str, Any]

    @classmethod
    def train(cls, trainer: Trainer, dataset: Dataset, splits: Splits, share: float | None = None) -> Self:
        """Train the network and split the test `dataset`. `share` overrides the poster's share of edges."""
        if is_lenet_input(trainer.images):
            title, layers = "LeNet", ["conv1", "conv2", "fc1", "fc2"]
            usual = 0.05 if "fashion" in dataset.name.lower() else 0.025
        else:
            title, layers, usual = "ResNet", ["layer4.1.conv2", "fc"], 0.3
        check_selection(share := usual if share is None else share, None)
        model = trainer.wrapped(trainer.trained(trainer.untrained()))
        study = Study(model, dataset, trainer.cache, splits, progress=trainer.progress)
        study.title = f"{title} on {dataset.name}"
        initial = trainer.untrained().state_dict()
        return cls(trainer, study, {"layers": layers, "share": share, "initial": initial})

    def scores(
        self, form: Form, groups: Sequence[Arrays], attacked: Arrays | None = None, seed: int = 0
    ) -> list[Floats]:
        """Fit a detector on the study's clean holdout and any `attacked` examples, and score each group.

        `seed` matters only to a detector that keeps random edges.
        """
        study, (name, settings) = self.study, form

        def run() -> Arrays:
            kind: Any = IMAGE_DETECTORS[name]
            detector = kind(**(self.edges if issubclass(kind, GraphDetector) else {}), **settings)
            detector.prepare(study.model, seed)
            examples = None if attacked is None else measure_group(study, detector, attacked, name)
            holdout = measure_group(study, detector, study.holdout, name)
            reference, _ = split(detector, len(holdout["predictions"]), study.splits.seed)
            detector.fit(take(holdout, reference), examples)
            return {"scores": detector.score(measure_group(study, detector, {"pixels": tested}, name)).main}

        tested = np.concatenate([group["pixels"] for group in groups])
        fitted = [group["pixels"] for group in (study.holdout, attacked) if group is not None]
        recipe = study.identity, study.splits, form, self.edges["share"], seed, list(map(len, fitted))
        code = code_digest(Subject.scores, IMAGE_DETECTORS[name], without=[IMAGE_DETECTORS])
        scores = study.cache.get(recipe, np.concatenate([*fitted, tested]), run, code=code)["scores"]
        return np.split(scores, np.cumsum([len(group["pixels"]) for group in groups])[:-1])


def trainer_for(
    dataset: Dataset, cache: Cache, device: torch.device, seed: int, *, progress: bool
) -> Trainer:
    """Read a labelled data set into memory, and return a trainer for it."""
    labels = torch.from_numpy(dataset.require_labels())
    images = [image for _, image in dataset.read(range(dataset.size), to_levels)]
    if len({image.shape for image in images}) > 1 or labels.min() < 0:
        raise ToposentryError(
            f"cannot train on {dataset.name}; give images of one size, with labels from 0 up"
        )
    return Trainer(torch.stack(images), labels, cache, device, seed, progress)
