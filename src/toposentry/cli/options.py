"""The arguments and options that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toposentry.cli.groups import given
from toposentry.errors import ToposentryError

if TYPE_CHECKING:
    from toposentry.models import Model
    from toposentry.sentry import Sentry

IMAGE_DETECTOR_NAMES = (
    "default, persistence-diagram, raw-graph, lid, mahalanobis, padding, squeezing, nearest-neighbour, "
    "low-confidence"
)
BATCH_DETECTOR_NAMES = "tpsammd, mksammd, sammd, mmd, me, scf, c2st"
ATTACK_NAMES = (
    "fgsm, bim, pgd, targeted, embedding, minimal, apgd, autoattack, cw, deepfool, square, nes, simba, "
    "boundary, hopskipjump, patch, two-patches, words, faint-words, universal, robust-universal, transfer, "
    "rescaling, rescaling-nearest and rescaling-bicubic"
)
RULE_NAMES = "change, growth, magnitude, random"
DATA_FORMS = (
    "A folder of images, an archive, a Parquet table, an .npy or .npz file, "
    "or cifar10, cifar100, mnist, fashion-mnist or imagenet."
)
ATTACK_FORMS = f"Any of {ATTACK_NAMES}. Write pgd:1/255 to give one attack its own budget."
DEFAULT_CACHE = Path(".cache/toposentry")
_WHICH_OUTPUT = "Which of several returned tensors holds the class scores or the embedding."
_THRESHOLD_HELP = (
    "The probability from which a label is on: 0.7 for all, 0.7,0.5 for each, or cat=0.7. Default: 0.5. "
    "For an embedding, the cosine similarity below which an attack has succeeded. Default: 0.8."
)
_STEPS_HELP = (
    "The attack's iterations. Default: 10; 40 for minimal, 50 for deepfool, 100 for apgd and autoattack, "
    "500 for cw, 5,000 for square and boundary."
)


def option(text: str, metavar: str, panel: str | None = None, *names: str) -> Any:
    """Declare an option that takes a value. `panel` is the section of the help page that lists it."""
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


def flag(name: str, text: str, panel: str | None = None) -> Any:
    """Declare an option that takes no value and has no `--no-` form."""
    return typer.Option(name, help=text, rich_help_panel=panel)


def report_option(content: str) -> Any:
    """Declare an option that names the file to write `content` to."""
    return option(f"Write {content}; '-' is standard output.", "OUT", "Reports")


def _model_option(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Model", show_default=False)


def _module_option(text: str, metavar: str) -> Any:
    return option(text, metavar, "Your own model (an .onnx or .pt2 file, or package.module:function)")


def _second_option(what: str, metavar: str) -> Any:
    return option(
        f"An exported file's or a function's {what}. Default: as for --model.", metavar, "Second model"
    )


def _loss_option(text: str, metavar: str) -> Any:
    return option(text, metavar, "Topological losses (tpsammd, mksammd)")


Images = Annotated[
    list[str],
    typer.Argument(
        metavar="IMAGES",
        help="Image files, folders (recursive), zip or tar archives, Parquet tables, or .npy or .npz arrays.",
    ),
]
MODEL_FORMS = "A Hugging Face id, a local folder, an .onnx or .pt2 file, or package.module:function."
ModelName = Annotated[str, option(MODEL_FORMS, "MODEL", "Model", "--model")]
SentryFile = Annotated[str, typer.Argument(metavar="FILE", help="The .sentry file that fit wrote.")]
Twin = Annotated[
    str | None,
    option("A differentiable copy of a model without gradients, to attack it with.", "MODEL", "Model"),
]
FittedSecondModel = Annotated[
    str | None, option("The fitted second model, if it is your own code or has moved.", "MODEL")
]
SecondModel = Annotated[
    str | None,
    option(
        "A model whose opinion is compared with the guarded one's, in any form that --model takes, or none. "
        "A private one is the real defence. Default: a small public model.",
        "MODEL",
        "Second model",
    ),
]
Device = Annotated[str, _model_option("cpu, cuda, cuda:1, ... Default: CUDA if it is available.", "NAME")]
Alpha = Annotated[float, option("The false positive rate: the chance of flagging clean input.", "A")]
AtInputSize = Annotated[bool, flag("--at-input-size", "Resize images to the model's input before attacking.")]
Steps = Annotated[int | None, option(_STEPS_HELP, "N")]
CacheFolder = Annotated[Path, option("Where to keep attacked images, features, trials and downloads.", "DIR")]
StudySeed = Annotated[int, option("The seed for the splits, the attacks and the trials.", "N")]
Successes = Annotated[int, option("Successful images wanted from each attack.", "N", "Images", "--images")]
Budgets = Annotated[list[str], option("The budgets. Each attack runs with each one.", "LIST", "Attacks")]
BatchSizes = Annotated[list[str], option("The batch sizes to test.", "LIST", "Batches")]
Trials = Annotated[int, option("Batches to test for each attack and batch size.", "N", "Batches")]


@dataclass
class ModelOptions:
    """The options that describe a model. Each has the name of its argument in `load_model`."""

    labels: Annotated[
        str | None,
        _model_option("Class names, one per line or as JSON or CSV. CLIP needs them to classify.", "FILE"),
    ] = None
    template: Annotated[
        str | None, _model_option("The zero-shot prompt. Default: 'a photo of a {}'.", "TEXT")
    ] = None
    revision: Annotated[str | None, _model_option("A Hugging Face branch, tag or commit.", "NAME")] = None
    device: Device = "auto"
    precision: Annotated[str, _model_option("float32 or bfloat16. Default: bfloat16 if native.", "NAME")] = (
        "auto"
    )
    outputs: Annotated[
        str | None,
        _model_option("What the model returns: logits, probabilities, multi-label or embedding.", "KIND"),
    ] = None
    output: Annotated[str | None, _model_option(_WHICH_OUTPUT, "KEY_OR_INDEX")] = None
    threshold: Annotated[str | None, _model_option(_THRESHOLD_HELP, "T")] = None
    embedding: Annotated[str | None, _model_option("The embedding layer. Default: detected.", "LAYER")] = None
    hidden: Annotated[
        str | None, _model_option("The layer of hidden features. Default: detected.", "LAYER")
    ] = None
    size: Annotated[str | None, _module_option("Input size: 224, or height and width as 240,320.", "N")] = (
        None
    )
    mean: Annotated[str | None, _module_option("Channel means, from 0 to 1: 0.485,0.456,0.406.", "LIST")] = (
        None
    )
    std: Annotated[str | None, _module_option("Channel standard deviations: 0.229,0.224,0.225.", "LIST")] = (
        None
    )
    interpolation: Annotated[str | None, _module_option("bilinear (default) or bicubic.", "NAME")] = None
    resize_mode: Annotated[str | None, _module_option("crop (default) or squash.", "NAME")] = None
    crop_fraction: Annotated[
        float | None, _module_option("The share of each side that the centre crop keeps. Default: 1.", "X")
    ] = None

    @property
    def describes_model(self) -> bool:
        """Whether any option was given other than the device and the precision."""
        return bool(given(self).keys() - {"device", "precision"})

    def load(self, name: str, default_labels: list[str] | None = None) -> Model:
        """Load the model `name` with these options."""
        from toposentry.models import load_model

        return load_model(name, default_labels=default_labels, **self._arguments())

    def load_sentry(self, file: str, name: str | None, second: str | None, detector: str | None) -> Sentry:
        """Open a sentry. Given only the model's `name`, it loads the model with its own recipe."""
        from toposentry.sentry import Sentry

        if name is None and self.describes_model:
            raise ToposentryError(f"{file} describes its model; leave the model's options out")
        model = self.load(name) if name and self.describes_model else name
        return Sentry.load(file, model, second_model=second, detector=detector, device=self.device)

    def load_twin(self, name: str, model: Model) -> Model:
        """Load the model `name` as a differentiable copy of `model`, which these options describe."""
        from toposentry.models.loaders.twins import load_twin

        return load_twin(name, model, self.device)

    def _arguments(self) -> dict[str, Any]:
        return _parse_inputs(given(self), "")


@dataclass
class SecondModelOptions:
    """The options that choose and describe a second model."""

    second_model: SecondModel = None
    second_size: Annotated[str | None, _second_option("input size", "N")] = None
    second_mean: Annotated[str | None, _second_option("channel means", "LIST")] = None
    second_std: Annotated[str | None, _second_option("channel standard deviations", "LIST")] = None

    def load(self, guarded: Model) -> Model | str | None:
        """Return the `second_model` argument for `guarded`. A model that needs no options is only named."""
        from toposentry.models.loaders.second_models import load_second_model

        inputs = {name.removeprefix("second_"): value for name, value in given(self).items()}
        name = inputs.pop("model", "default")
        return load_second_model(name, guarded, **_parse_inputs(inputs, "second-")) if inputs else name


def _parse_inputs(options: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Turn the texts under `size`, `mean` and `std` into lists of numbers."""
    for key, kind in (("size", int), ("mean", float), ("std", float)):
        if (text := options.get(key)) is None:
            continue
        try:
            options[key] = list(map(kind, text.strip("()[]").replace(",", " ").replace("x", " ").split()))
        except ValueError:
            raise ToposentryError(f"--{prefix}{key} is '{text}'; give numbers, with commas between") from None
    return options


@dataclass
class ModelOrOutputOptions(ModelOptions):
    """The model options of a command that has `-o`. There, `--output` may also name the result."""

    output: Annotated[
        str | None, _model_option(f"{_WHICH_OUTPUT} Without -o, this is the long form of -o.", "KEY_OR_INDEX")
    ] = None

    def take_destination(self, short_form: str | None, default: str | None = None) -> str:
        """Return the path to write to, from `-o` or else from `--output`.

        In the second case `output` is cleared, as it does not describe the model.
        """
        if not short_form:
            short_form, self.output = self.output, None
        if (destination := short_form or default) is None:
            raise ToposentryError("nowhere to write the result; give -o and a path")
        return destination


@dataclass
class LossOptions:
    """The settings of the topological losses of Vu et al."""

    order: Annotated[
        float | None, _loss_option("The power of the bar lengths in total persistence. Default: 1.", "X")
    ] = None
    sigma: Annotated[
        float | None,
        _loss_option("The multi-scale kernel's scale. Default: the median squared death / 8.", "X"),
    ] = None
    max_dim: Annotated[int | None, _loss_option("The highest degree of homology. Default: 0.", "N")] = None


def items(values: list[str]) -> tuple[str, ...]:
    """Return the distinct values of an option that may be repeated, or may list its values with commas."""
    return tuple(dict.fromkeys(item.strip() for value in values for item in value.split(",") if item.strip()))


def numbers[T: (int, float)](name: str, values: list[str], kind: Callable[[str], T]) -> tuple[T, ...]:
    """Return the distinct numbers in the list option `--name`, in increasing order."""
    try:
        return tuple(sorted(set(map(kind, items(values)))))
    except ValueError:
        wanted, text = "whole numbers" if kind is int else "numbers", ",".join(values)
        raise ToposentryError(f"--{name} is '{text}'; give {wanted}, with commas between") from None
