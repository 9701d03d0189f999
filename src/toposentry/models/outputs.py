"""Working out which of a model's outputs holds its class scores or its embedding, and what that output means.

The meaning must be stated by the user, declared by the model or clear from the values. Otherwise the model is
refused.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn

from toposentry.errors import ToposentryError, check_choice
from toposentry.models.backends.layers import eval_mode, first_tensor
from toposentry.models.backends.layouts import Operation, OperationRecorder
from toposentry.models.recipe import ModelRecipe, ModelSource, Task

Outputs = Literal["logits", "probabilities", "multi-label", "embedding"]
_PROBLEM_TYPES = {
    "single_label_classification": "logits",
    "multi_label_classification": "multi-label",
    "regression": "regression",
}
_FEATURE_NAMES = re.compile("(?!.*logit).*(emb|feat|hidden|pool)", re.IGNORECASE)
_SIGMOID_RESOLUTION = 6e-8


@dataclass(frozen=True)
class OutputFormat:
    """What a model returns.

    Attributes:
        kind: What the output means.
        name: The output's key or index, or None if the model returns a bare tensor.
        is_raw: Whether the output is known to come straight from a linear layer. A multi-label output whose
            values lie in [0, 1] is otherwise taken to come from a sigmoid.
    """

    kind: Outputs
    name: str | None = None
    is_raw: bool = False


class OutputProbe:
    """A probe runs `network` on a few `inputs`, and records its linear and convolutional layers' outputs.

    `known` holds those operations of the network that do not run in PyTorch, and so cannot be recorded.
    """

    def __init__(self, network: Callable[..., Any], inputs: Tensor, known: Sequence[Operation] = ()) -> None:
        with torch.no_grad(), eval_mode(network), OperationRecorder(len(inputs)) as recorder:
            self.result = network(inputs.clone())
        self._network, self._batch_size = network, len(inputs)
        self._operations = [op for op in (*recorder.operations, *known) if op.is_weighted]

    def output_format(
        self, outputs: Outputs | None, output: str | int | None, labels: int, source: ModelSource
    ) -> OutputFormat:
        """Return which tensor is the model's output, and what it holds.

        `outputs` and `output` are what the user stated, and whichever is None is inferred from the model.
        `labels` is the number of class names that were given.
        """
        if source.kind != "code" and is_headless(self._network):
            if outputs not in (None, "embedding"):
                raise ToposentryError(f"'{source.name}' has no classifier head, so gives no {outputs}")
            outputs = "embedding"
        name = self._choose_output(outputs) if output is None else self._find_output(output)
        scores = class_scores(self.result, name, self._batch_size)
        if (kind := outputs or self.kind(name, labels)) == "regression":
            raise ToposentryError(
                "the model returns quantities and no classes (regression), which is not supported; "
                "give --outputs (outputs= in Python) if they are class scores or an embedding"
            )
        if kind is None:
            raise unknown_outputs(f"the model's {scores.shape[1]} output(s)")
        return OutputFormat(cast(Outputs, kind), name or None, self._kind_from_values(scores) == "logits")

    def kind(self, name: str, labels: int = 0) -> str | None:
        """Return what the named tensor holds, such as "logits", or None if that is in doubt."""
        scores = class_scores(self.result, name, self._batch_size)
        width, config = scores.shape[1], getattr(self._network, "config", None)
        declared = _PROBLEM_TYPES.get(str(getattr(config, "problem_type", None)))
        # A multi-label model with one label chooses between two classes, so it counts as a classifier.
        if declared == "regression" or (declared == "multi-label" and width > 1):
            return declared
        if _FEATURE_NAMES.match(name):
            return None
        if measured := self._kind_from_values(scores):
            return measured
        if (classes := getattr(self._network, "num_classes", None)) == 0:
            return "embedding"
        is_unbounded = bool(((scores < 0) | (scores > 1)).any())
        if name.split(".")[-1] == "logits" or (is_unbounded and width in (classes, labels)):
            return "logits"
        return None

    def _kind_from_values(self, scores: Tensor) -> str | None:
        """Return the kind of `scores`, judged by their sums and by comparing them with layers' outputs."""
        values, tolerance = scores.float().cpu(), max(1e-5, 4 * torch.finfo(scores.dtype).eps)
        width = values.shape[1]
        layer_outputs = [op.output_means for op in self._operations if op.output_means.shape == values.shape]

        def equals(first: Tensor, second: Tensor) -> bool:
            return torch.allclose(first, second, rtol=tolerance, atol=1e-5)

        if any(equals(values, layer) for layer in layer_outputs):
            return "logits"
        is_sigmoid = any(equals(values, layer.sigmoid()) for layer in layer_outputs)
        if width == 1:
            return "probabilities" if is_sigmoid else None
        # A model may clamp its probabilities above zero, which adds a little to the sum for each class.
        slack = tolerance + 1e-6 * width
        if (values >= 0).all() and ((values.sum(dim=1) - 1).abs() <= slack).all():
            return "probabilities"
        if (values.logsumexp(dim=1).abs() <= slack).all():
            return "logits"
        if is_sigmoid:
            return "multi-label"
        if equals(values.norm(dim=1), torch.ones(())):
            return "embedding"
        is_scaled = any(equals(values, layer * (values.norm() / layer.norm())) for layer in layer_outputs)
        return "logits" if is_scaled else None

    def _choose_output(self, outputs: Outputs | None) -> str:
        """Return the name of the only tensor that could be the model's output, or raise an error."""
        tensors = named_tensors(self.result)
        vectors = [name for name, tensor in tensors.items() if _is_scores(tensor, self._batch_size)]
        if outputs == "embedding" and len(tensors) > 1:
            if len(vectors) == 1:
                return vectors[0]
            raise ToposentryError(
                f"the model returns {_describe(tensors)}; name the embedding with output=, or with --output "
                "KEY_OR_INDEX (and -o for the file to write)"
            )
        if len(tensors) < 2 or "logits" in tensors:
            return "logits" if "logits" in tensors else next(iter(tensors), "")
        names = [name for name, tensor in tensors.items() if self.may_be_scores(name, tensor)]
        kinds = {name: self.kind(name) for name in names}
        if names and set(kinds.values()) <= {"logits", "probabilities"}:
            # A model may return both its logits and their softmax. Either one will then do.
            first, *others = (
                as_logits(class_scores(self.result, name), kind == "probabilities").softmax(1)
                for name, kind in kinds.items()
            )
            if all(other.shape == first.shape and other.allclose(first, atol=1e-5) for other in others):
                return names[0]
        raise ToposentryError(
            f"the model returns {_describe(tensors)}; name the one that holds the classes' scores with "
            "output=, or with --output KEY_OR_INDEX (and -o for the file to write)"
        )

    def may_be_scores(self, name: str, tensor: Tensor) -> bool:
        """Return whether `tensor` has the shape of class scores, and does not look like features.

        Features are recognised by their name, or by being the input of a weighted layer.
        """
        if not _is_scores(tensor, self._batch_size) or _FEATURE_NAMES.match(name):
            return False
        values = tensor.float().cpu().reshape(len(tensor), -1)
        feeds_a_layer = any(torch.equal(values, op.input_means) for op in self._operations)
        return not feeds_a_layer or self.kind(name) in ("logits", "probabilities")

    def _find_output(self, output: str | int) -> str:
        """Return the name of the tensor that the user chose by key or index."""
        tensors, name = named_tensors(self.result), str(output)
        keys = list(_members(self.result))
        if name not in tensors and re.fullmatch(r"-?\d+", name) and -len(keys) <= int(name) < len(keys):
            name = keys[int(name)]
        if name not in tensors:
            fix = "leave output out" if isinstance(self.result, Tensor) else "name one of those"
            raise ToposentryError(f"the model has no output '{output}', only {_describe(tensors)}; {fix}")
        return name


def check_outputs_kind(outputs: object) -> None:
    """Raise an error unless `outputs` is None or a supported kind of output."""
    if outputs is not None:
        check_choice("outputs", outputs, get_args(Outputs))


def check_guessed_reading(network: nn.Module, inputs: Tensor, recipe: ModelRecipe) -> None:
    """Refuse the recipe from an old `.sentry` file if it misreads the network's output.

    Sentries that were saved in file format 1 guessed which tensor held the class scores, and whether they
    were logits or probabilities.
    """
    probe = OutputProbe(network, inputs)
    tensors, guessed = named_tensors(probe.result), first_tensor(probe.result)
    name = next(name for name, tensor in tensors.items() if tensor is guessed)
    kind, assumed = probe.kind(name), "probabilities" if recipe.probabilities else "logits"
    if kind is None and probe.may_be_scores(name, tensors[name]):
        # Sigmoids and rectified features are never negative, and logits nearly always are somewhere.
        kind = assumed if recipe.probabilities or (tensors[name] < 0).any() else None
    if kind != assumed or (recipe.source.kind != "code" and is_headless(network)):
        raise ToposentryError(
            f"this sentry was fitted with the model's first output read as {assumed}, which it does not seem "
            f"to be; fit again with --outputs or --output, or give wrap(module, outputs='{assumed}', ...) "
            "as the model if that reading is right"
        )


def as_logits(
    scores: Tensor, are_probabilities: bool, task: Task = "single-label", thresholds: Sequence[float] = ()
) -> Tensor:
    """Return a model's (N, outputs) `scores` as logits.

    A classifier's single output is taken as the score of the second of two classes. With `thresholds`, each
    logit is measured from that of its threshold.
    """
    scores = scores.float()
    if task == "embedding":
        return scores[:, :0]
    if task == "multi-label":
        if are_probabilities:
            # A float32 sigmoid cannot come closer to 1 than this. Values outside 0 to 1 become NaN.
            scores = (scores + _SIGMOID_RESOLUTION).log() - (1 - scores + _SIGMOID_RESOLUTION).log()
        return scores - scores.new_tensor(thresholds or 0.5).logit()
    if scores.shape[1] > 1:
        return (scores + 1e-30).log() if are_probabilities else scores
    pair = torch.cat([1 - scores if are_probabilities else torch.zeros_like(scores), scores], dim=1)
    logits = (pair + 1e-30).log() if are_probabilities else pair
    return logits - scores.new_tensor([0.5, *thresholds]).logit() if thresholds else logits


def named_tensors(result: Any) -> dict[str, Tensor]:
    """Return the tensors in a model's result by key or index. Nested ones get names such as "heads.0"."""
    if isinstance(result, Tensor):
        return {"": result}
    return {
        f"{key}.{name}" if name else key: tensor
        for key, member in _members(result).items()
        for name, tensor in named_tensors(member).items()
    }


def _members(result: Any) -> dict[str, Any]:
    """Return the items of a mapping, tuple, list or dataclass by key, index or field name."""
    if isinstance(result, Mapping):
        return {str(key): member for key, member in result.items()}
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", map(str, range(len(result)))), result, strict=True))
    return vars(result) if is_dataclass(result) and hasattr(result, "__dict__") else {}


def _describe(tensors: dict[str, Tensor]) -> str:
    """List the names and shapes of `tensors`, for an error message."""
    named = [f"{name or 'a tensor'} of shape {tuple(tensor.shape)}" for name, tensor in tensors.items()]
    return ", ".join(named[:8]) + ", ..." * (len(named) > 8) or "other things than tensors"


def _is_scores(tensor: Tensor, batch_size: int | None) -> bool:
    """Return whether `tensor` holds one vector of floats per image."""
    has_rows = tensor.ndim > 0 and batch_size in (None, len(tensor))
    return has_rows and tensor.is_floating_point() and tensor.shape[2:].numel() == 1


def class_scores(result: Any, output: str | None, batch_size: int | None = None) -> Tensor:
    """Return the tensor named `output` in a model's result, with the shape (N, outputs).

    Without a name, this takes the tensor called `logits`, or else the first one.
    """
    scores = named_tensors(result).get(output) if output else first_tensor(result)
    if scores is None or not _is_scores(scores, batch_size):
        found = type(result).__name__ if scores is None else f"{scores.dtype} of shape {tuple(scores.shape)}"
        raise ToposentryError(f"the model returned {found}; give one that returns a vector per image")
    return scores.reshape(len(scores), -1)


def check_probabilities(scores: Tensor) -> None:
    """Raise an error unless `scores` lie in [0, 1] and, if there are several per row, sum to 1."""
    if ((scores < 0) | (scores > 1)).any():
        raise ToposentryError("the model's outputs leave 0 to 1, so are no probabilities; check outputs")
    if scores.shape[1] > 1 and ((scores.float().sum(dim=1) - 1).abs() > 0.02).any():
        raise ToposentryError(
            "the model's probabilities do not add up to 1; if each label has its own, give --outputs "
            "multi-label, or outputs='multi-label' in Python"
        )


def is_headless(network: object) -> bool:
    """Return whether a checkpoint has no classifier head, in which case it has zero classes."""
    config = getattr(network, "config", None)
    return 0 in (getattr(network, "num_classes", None), getattr(config, "num_labels", None))


def unknown_outputs(what: str) -> ToposentryError:
    """Return the error for outputs whose meaning is in doubt. `what` names them."""
    return ToposentryError(
        f"cannot tell what {what} mean; say so with --outputs, or outputs= in Python, as one of "
        f"{', '.join(get_args(Outputs))}"
    )
