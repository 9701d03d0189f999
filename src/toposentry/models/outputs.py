"""What a classifier's outputs mean. That is stated, declared or beyond doubt, or the model is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from toposentry.errors import ToposentryError, check_choice
from toposentry.models.backends.layers import evaluating, first_tensor
from toposentry.models.backends.layouts import Recorder, Step
from toposentry.models.recipe import ModelRecipe

Outputs = Literal["logits", "probabilities", "multi-label", "embedding"]
_UNSUPPORTED = {
    "multi-label": "gives each label a score of its own (multi-label)",
    "embedding": "returns an embedding and no classes",
    "regression": "returns quantities and no classes (regression)",
}
_PROBLEM_TYPES = {
    "single_label_classification": "logits",
    "multi_label_classification": "multi-label",
    "regression": "regression",
}
_FEATURE_NAMES = re.compile("(?!.*logit).*(emb|feat|hidden|pool)", re.IGNORECASE)


@dataclass(frozen=True)
class OutputFormat:
    """Which of a model's tensors holds the classes' scores, and whether they are probabilities."""

    output: str | None
    probabilities: bool


class OutputProbe:
    """One pass of `network` over a few `inputs`, with a record of what its layers computed."""

    def __init__(self, network: nn.Module, inputs: Tensor) -> None:
        with torch.no_grad(), evaluating(network), Recorder(len(inputs)) as recorder:
            self.result = network(inputs.clone())
        self._network, self._images = network, len(inputs)
        self._steps: list[Step] = [step for step in recorder.steps if step.is_weighted]

    def output_format(
        self, outputs: Outputs | None, output: str | int | None, *, labels: int, is_checkpoint: bool
    ) -> OutputFormat:
        """From what the user stated, or else from the model. `labels` counts the class names given."""
        if is_checkpoint:
            _refuse_headless(self._network)
        name = self._choose() if output is None else self._find(output)
        scores = class_scores(self.result, name, self._images)
        kind = outputs or self.kind(name, labels)
        if kind is None:
            raise ToposentryError(
                f"cannot tell what the model's {scores.shape[1]} output(s) mean; say so with --outputs, or "
                f"outputs= in Python, as one of {', '.join(get_args(Outputs))}"
            )
        refuse_unsupported(kind, is_stated=outputs is not None)
        if kind == "probabilities":
            check_probabilities(scores)
        return OutputFormat(name or None, kind == "probabilities")

    def kind(self, name: str, labels: int = 0) -> str | None:
        """What the named tensor is, or None if that is in doubt."""
        scores = class_scores(self.result, name, self._images)
        width, config = scores.shape[1], getattr(self._network, "config", None)
        declared = _PROBLEM_TYPES.get(str(getattr(config, "problem_type", None)))
        # A single label that is on or off is a choice between two classes.
        if declared == "regression" or (declared == "multi-label" and width > 1):
            return declared
        if _FEATURE_NAMES.match(name):
            return None
        if measured := self._measured_kind(scores):
            return measured
        if (classes := getattr(self._network, "num_classes", None)) == 0:
            return "embedding"
        is_unbounded = bool(((scores < 0) | (scores > 1)).any())
        if name.split(".")[-1] == "logits" or (is_unbounded and width in (classes, labels)):
            return "logits"
        return None

    def _measured_kind(self, scores: Tensor) -> str | None:
        """From the values alone: how they add up, and how they relate to what a layer computed."""
        values, rounding = scores.float().cpu(), max(1e-5, 4 * torch.finfo(scores.dtype).eps)
        width = values.shape[1]
        heads = [step.made for step in self._steps if step.made.shape == values.shape]

        def equals(first: Tensor, second: Tensor) -> bool:
            return torch.allclose(first, second, rtol=rounding, atol=1e-5)

        if any(equals(values, head) for head in heads):
            return "logits"
        if width == 1:
            return "probabilities" if any(equals(values, head.sigmoid()) for head in heads) else None
        # Clamping keeps a probability from zero, and adds a little to the sum for each class.
        slack = rounding + 1e-6 * width
        if (values >= 0).all() and ((values.sum(dim=1) - 1).abs() <= slack).all():
            return "probabilities"
        if (values.logsumexp(dim=1).abs() <= slack).all():
            return "logits"
        if any(equals(values, head.sigmoid()) for head in heads):
            return "multi-label"
        if equals(values.norm(dim=1), torch.ones(())):
            return "embedding"
        is_tempered = any(equals(values, head * (values.norm() / head.norm())) for head in heads)
        return "logits" if is_tempered else None

    def _choose(self) -> str:
        """The only tensor that could hold the classes' scores."""
        tensors = named_tensors(self.result)
        if len(tensors) < 2 or "logits" in tensors:
            return "logits" if "logits" in tensors else next(iter(tensors), "")
        names = [name for name, tensor in tensors.items() if self.may_be_scores(name, tensor)]
        kinds = [self.kind(name) for name in names]
        if names and set(kinds) <= {"logits", "probabilities"}:
            # Logits beside their own softmax are one answer.
            first, *others = (
                as_logits(class_scores(self.result, name), probabilities=kind == "probabilities").softmax(
                    dim=1
                )
                for name, kind in zip(names, kinds, strict=True)
            )
            if all(other.shape == first.shape and other.allclose(first, atol=1e-5) for other in others):
                return names[0]
        raise ToposentryError(
            f"the model returns {_listed(tensors)}; name the one that holds the classes' scores with "
            "output=, or with --output KEY_OR_INDEX (and -o for the file to write)"
        )

    def may_be_scores(self, name: str, tensor: Tensor) -> bool:
        """False for a tensor of another shape, and for features, known by their name or by their use."""
        if not _is_scores(tensor, self._images) or _FEATURE_NAMES.match(name):
            return False
        values = tensor.float().cpu().reshape(len(tensor), -1)
        feeds_a_layer = any(torch.equal(values, step.received) for step in self._steps)
        return not feeds_a_layer or self.kind(name) in ("logits", "probabilities")

    def _find(self, output: str | int) -> str:
        tensors, name = named_tensors(self.result), str(output)
        keys = list(_members(self.result))
        if name not in tensors and re.fullmatch(r"-?\d+", name) and -len(keys) <= int(name) < len(keys):
            name = keys[int(name)]
        if name not in tensors:
            fix = "leave output out" if isinstance(self.result, Tensor) else "name one of those"
            raise ToposentryError(f"the model has no output '{output}', only {_listed(tensors)}; {fix}")
        return name


def check_outputs_kind(outputs: object) -> None:
    if outputs is not None:
        check_choice("outputs", outputs, get_args(Outputs))
        refuse_unsupported(str(outputs), is_stated=True)


def check_guessed_reading(network: nn.Module, inputs: Tensor, recipe: ModelRecipe) -> None:
    """Refuse a recipe from a file of format 1, where the network shows that its guess was wrong."""
    if recipe.source.kind != "code":
        _refuse_headless(network)
    trial = OutputProbe(network, inputs)
    tensors, guessed = named_tensors(trial.result), first_tensor(trial.result)
    name = next(name for name, tensor in tensors.items() if tensor is guessed)
    kind, assumed = trial.kind(name), "probabilities" if recipe.probabilities else "logits"
    if kind is None and trial.may_be_scores(name, tensors[name]):
        # Sigmoids and rectified features are never negative, and logits nearly always are somewhere.
        kind = assumed if recipe.probabilities or (tensors[name] < 0).any() else None
    if kind != assumed:
        refuse_unsupported(str(kind), is_stated=False)
        raise ToposentryError(
            f"this sentry was fitted with the model's first output read as {assumed}, which it does not seem "
            f"to be; fit again with --outputs or --output, or give wrap(module, outputs='{assumed}', ...) "
            "as the model if that reading is right"
        )


def as_logits(scores: Tensor, *, probabilities: bool) -> Tensor:
    """Return a classifier's (N, outputs) `scores` as logits. A single output is the second of two classes."""
    scores = scores.float()
    if probabilities:
        scores = torch.cat([1 - scores, scores], dim=1) if scores.shape[1] == 1 else scores
        return (scores + 1e-30).log()
    return torch.cat([torch.zeros_like(scores), scores], dim=1) if scores.shape[1] == 1 else scores


def named_tensors(result: Any) -> dict[str, Tensor]:
    """The tensors in a result, by key or index. Nested ones have names such as "heads.0"."""
    if isinstance(result, Tensor):
        return {"": result}
    return {
        f"{key}.{name}" if name else key: tensor
        for key, member in _members(result).items()
        for name, tensor in named_tensors(member).items()
    }


def _members(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return {str(key): member for key, member in result.items()}
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", map(str, range(len(result)))), result, strict=True))
    return vars(result) if is_dataclass(result) and hasattr(result, "__dict__") else {}


def _listed(tensors: dict[str, Tensor]) -> str:
    named = [f"{name or 'a tensor'} of shape {tuple(tensor.shape)}" for name, tensor in tensors.items()]
    return ", ".join(named[:8]) + ", ..." * (len(named) > 8) or "other things than tensors"


def _is_scores(tensor: Tensor, images: int | None) -> bool:
    has_rows = tensor.ndim > 0 and images in (None, len(tensor))
    return has_rows and tensor.is_floating_point() and tensor.shape[2:].numel() == 1


def class_scores(result: Any, output: str | None, images: int | None = None) -> Tensor:
    """The named tensor as (n, outputs). Without a name it is the first, or the one called logits."""
    scores = named_tensors(result).get(output) if output else first_tensor(result)
    if scores is None or not _is_scores(scores, images):
        found = type(result).__name__ if scores is None else f"{scores.dtype} of shape {tuple(scores.shape)}"
        raise ToposentryError(f"the model returned {found}; give a classifier that returns (n, classes)")
    return scores.reshape(len(scores), -1)


def check_probabilities(scores: Tensor) -> None:
    if ((scores < 0) | (scores > 1)).any():
        raise ToposentryError("the model's outputs leave 0 to 1, so are no probabilities; check outputs")
    if scores.shape[1] > 1 and ((scores.float().sum(dim=1) - 1).abs() > 0.02).any():
        raise ToposentryError(
            "the model's probabilities do not add up to 1, and multi-label models are not supported yet; "
            "give a model that chooses one class"
        )


def _refuse_headless(network: nn.Module) -> None:
    """timm and transformers both declare a checkpoint without a classifier as having no classes."""
    config = getattr(network, "config", None)
    if 0 in (getattr(network, "num_classes", None), getattr(config, "num_labels", None)):
        refuse_unsupported("embedding", is_stated=True)


def refuse_unsupported(kind: str, *, is_stated: bool) -> None:
    if kind in _UNSUPPORTED:
        other = "" if is_stated else ", or --outputs logits (outputs= in Python) if this one does"
        raise ToposentryError(
            f"the model {_UNSUPPORTED[kind]}, which toposentry does not support yet; "
            f"give a model that chooses one class{other}"
        )
