"""Arguments that several commands share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toposentry.errors import ToposentryError

if TYPE_CHECKING:
    from toposentry.models import Model


def _model_option(text: str, metavar: str, panel: str = "Model") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


def seed_option(text: str) -> Any:
    return typer.Option(metavar="N", help=text)


def _module_option(text: str, metavar: str) -> Any:
    return _model_option(text, metavar, "Your own module (--model package.module:function)")


def _loss_option(text: str, metavar: str) -> Any:
    return _model_option(text, metavar, "Topological losses (tpsammd, mksammd)")


def report_option(kind: str) -> Any:
    return typer.Option(
        metavar="OUT", help=f"Write {kind}; '-' is standard output.", rich_help_panel="Reports"
    )


def graph_option(text: str, metavar: str) -> Any:
    return _model_option(text, metavar, "Induced graphs (persistence-diagram, raw-graph)")


Images = Annotated[
    list[str],
    typer.Argument(metavar="IMAGES", help="Image files, folders (recursive), or .npy or .npz arrays."),
]
ModelName = Annotated[
    str,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="A Hugging Face id, a local folder, or package.module:function.",
        rich_help_panel="Model",
    ),
]
Labels = Annotated[
    str | None, _model_option("Class names: one a line, or JSON or CSV. Zero-shot models need them.", "FILE")
]
Template = Annotated[str | None, _model_option("The zero-shot prompt. Default: 'a photo of a {}'.", "TEXT")]
Revision = Annotated[str | None, _model_option("A Hugging Face branch, tag or commit.", "NAME")]
Device = Annotated[str, _model_option("cpu, cuda, cuda:1, ... Default: CUDA if there is one.", "NAME")]
Precision = Annotated[
    str, _model_option("float32 or bfloat16. Default: bfloat16 where it is native.", "NAME")
]
Outputs = Annotated[
    str | None,
    _model_option("What a classifier returns: logits, probabilities, multi-label or embedding.", "KIND"),
]
_OUTPUT = "Which of several returned tensors holds the classes' scores."
Output = Annotated[str | None, _model_option(_OUTPUT, "KEY_OR_INDEX")]
OutputBesideFile = Annotated[
    str | None, _model_option(f"{_OUTPUT} Without -o, this is the long form of -o.", "KEY_OR_INDEX")
]
Embedding = Annotated[str | None, _model_option("A classifier's embedding layer. Default: found.", "LAYER")]
Hidden = Annotated[str | None, _model_option("The layer for hidden features. Default: found.", "LAYER")]
Size = Annotated[str | None, _module_option("Input size: 224, or height and width as 240,320.", "N")]
Mean = Annotated[str | None, _module_option("Channel means for pixels in 0 to 1: 0.485,0.456,0.406.", "LIST")]
Std = Annotated[str | None, _module_option("Channel standard deviations: 0.229,0.224,0.225.", "LIST")]
Interpolation = Annotated[str | None, _module_option("bilinear (default) or bicubic.", "NAME")]
ResizeMode = Annotated[str | None, _module_option("crop (default) or squash.", "NAME")]
CropFraction = Annotated[float | None, _module_option("The share kept by the centre crop. Default: 1.", "X")]
Alpha = Annotated[float, typer.Option(metavar="A", help="The false-alarm rate.")]
AtInputSize = Annotated[
    bool, typer.Option("--at-input-size", help="Resize to the model's input first, and perturb there.")
]
Steps = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Default: 10; 40 for minimal, 50 for deepfool, 100 for apgd and autoattack, "
        "500 for cw, 5,000 for square and boundary.",
    ),
]
Order = Annotated[
    float | None, _loss_option("The power of the bar lengths in total persistence. Default: 1.", "X")
]
Sigma = Annotated[
    float | None, _loss_option("The multi-scale kernel's scale. Default: the median squared death / 8.", "X")
]
MaxDim = Annotated[int | None, _loss_option("The highest degree of homology. Default: 0.", "N")]

IMAGE_DETECTOR_NAMES = (
    "default, persistence-diagram, raw-graph, lid, mahalanobis, padding, squeezing, nearest-neighbour, "
    "low-confidence"
)
BATCH_DETECTOR_NAMES = "tpsammd, mksammd, sammd, mmd, me, scf, c2st"
ATTACK_NAMES = (
    "fgsm, bim, pgd, targeted, embedding, minimal, apgd, autoattack, square, cw, deepfool and boundary"
)
RULE_NAMES = "change, growth, magnitude, random"
_CHECKPOINT = ("labels", "template", "revision", "device", "precision", "embedding", "hidden")
_RETURNED = ("outputs", "output")
_MODULE = ("size", "mean", "std", "interpolation", "resize_mode", "crop_fraction")


def given(arguments: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def destination(arguments: dict[str, Any], default: str | None = None) -> str:
    """Where a command writes. That is `-o` or else `--output`, which then no longer describes the model."""
    found: str | None = arguments["to"] or arguments.pop("output") or default
    if found is None:
        raise ToposentryError("nowhere to write the result; give -o and a path")
    return found


def describe_model(arguments: dict[str, Any]) -> bool:
    """Whether they say more of the model than its name and where it runs."""
    return bool(given(arguments, _CHECKPOINT + _RETURNED + _MODULE).keys() - {"device", "precision"})


def model_from(arguments: dict[str, Any], default_labels: list[str] | None = None) -> Model:
    """The model that a command's parsed `arguments` describe."""
    from toposentry.models import load_model

    options = given(arguments, _CHECKPOINT + _RETURNED + _MODULE)
    for name, kind in (("size", int), ("mean", float), ("std", float)):
        if name in options:
            try:
                parts = options[name].strip("()[]").replace(",", " ").replace("x", " ").split()
                options[name] = [kind(part) for part in parts]
            except ValueError:
                raise ToposentryError(
                    f"--{name} is '{options[name]}'; give numbers, with commas between"
                ) from None
    return load_model(arguments["model"], default_labels=default_labels, **options)
