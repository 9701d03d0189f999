"""Attacks a stream of images, and tests whether each result fools the model once it is rounded to 8 bits.

An attack's budget is the most that it may change any pixel value. One level is 1/255 of the pixel range.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from toposentry.arrays import Array
from toposentry.attacks.evasion import Evasion
from toposentry.attacks.goals import Goal
from toposentry.attacks.kinds import AttackRun
from toposentry.attacks.preparing import OwnImages, needs_own_images, prepare
from toposentry.attacks.registry import find_attack
from toposentry.attacks.settings import AttackSettings, settings_for
from toposentry.attacks.task import AttackTask, features_of
from toposentry.attacks.twin import with_twin
from toposentry.errors import ToposentryError
from toposentry.images import Frame, Images, ImageStream
from toposentry.images.convert import to_levels
from toposentry.images.encoded import is_file_object
from toposentry.models import Features, Model
from toposentry.models.loaders.second_models import SecondModel
from toposentry.models.model import require_model
from toposentry.models.protected import Protect
from toposentry.progress import progress_bar
from toposentry.sentry import Sentry
from toposentry.sentry.calibration import DEFAULT_ALPHA

_BATCH_PIXELS = 8_000_000


@dataclass(frozen=True)
class AttackedImage:
    """The result of `attack` for one image.

    Attributes:
        source: The original's file, or a name made from its position if it was given in memory.
        original_prediction: The model's prediction for the original image.
        prediction: The model's prediction for the attacked image.
        success: Whether the two predictions differ. With protected classes, the image must have left them.
            For an embedding model, `similarity` must be below the model's threshold. Success is judged on
            `image` itself, so it stays the same after the image is saved in a lossless format.
        image: The attacked image, as a uint8 array of the shape (H, W, C).
        similarity: The cosine similarity between the embeddings of the original and the attacked image.

    Example:
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(1)
        >>> (result,) = attack(digits.model, digits.images, eps="64/255")
        >>> result.success, result.image.shape
        (True, (32, 32, 1))
    """

    source: str
    original_prediction: str
    prediction: str
    success: bool
    image: Array = field(repr=False)
    similarity: float


def attack(
    model: Model,
    images: Images,
    *,
    attack: str | None = None,
    eps: float | str = "4/255",
    steps: int | None = None,
    at_input_size: bool = False,
    spare_black: bool = False,
    protect: Protect = None,
    twin: Model | None = None,
    evade: Sentry | None = None,
    with_key: bool = True,
    stand_ins: Sequence[SecondModel] | None = None,
    own_images: Images | None = None,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
    progress: bool = False,
) -> list[AttackedImage]:
    """Make adversarial images that change the model's own predictions, to test a model or a sentry.

    No pixel value moves by more than `eps`, which is called the budget. Patches, words and rescaling have no
    budget. Success is judged on the 8-bit result, after the model's own library has resized and cropped it.
    On a multi-label model it means that a label crossed its threshold, and on an embedding model that the
    embedding moved away from the original's.

    | `attack` | Method | Default `steps` |
    | --- | --- | --- |
    | `fgsm` | One signed gradient step of size eps | Always 1 |
    | `bim` | Signed gradient steps of size 2.5 eps / steps, at most eps | 10 |
    | `pgd` | The same, from a random start | 10 |
    | `targeted` | PGD towards a random other class or label, or the next image's embedding | 10 |
    | `embedding` | PGD away from the image's own embedding, without using the classes | 10 |
    | `minimal` | Small Euclidean steps, until the prediction first changes | 40 |
    | `nes`, `simba` | Searches that need only the model's scores. A step is one query | 5,000 |
    | `transfer` | An attack on the `stand_ins`, without the model's gradients | 30 |
    | `universal` | One pattern for all images, trained on `own_images` | 200 |
    | `robust-universal` | The same, trained through crops, padding and JPEG | 200 |
    | `patch`, `two-patches` | A sticker over 2 to 5% of the image, trained on `own_images` | 300 |
    | `words`, `faint-words` | Another class's name, written on the image. A step is one try | 10 |
    | `rescaling` | Hides one of `own_images` from view, for a bilinear resize without antialiasing | 4 |
    | `rescaling-nearest`, `rescaling-bicubic` | The same for those resizes | 4 |
    | `apgd` | APGD on the cross-entropy | 100 |
    | `square` | Square, which needs no gradients. A step is one query | 5,000 |
    | `autoattack` | APGD, targeted APGD (from four classes up), targeted FAB, then Square | 100 |
    | `cw` | Carlini-Wagner, which seeks the smallest Euclidean change inside the budget | 500 |
    | `deepfool` | Euclidean DeepFool, inside the budget | 50 |
    | `boundary` | Boundary, which needs only the predicted class | 5,000 |
    | `hopskipjump` | HopSkipJump, which needs only that too | 20 |

    The last seven come from pyautoattack and foolbox, and need the extra `attacks`. They give the original
    image back when they fail. In `autoattack`, `steps` applies to APGD and FAB, and Square always has a limit
    of 5,000 queries. `cw` splits its steps into runs that weight its loss differently: one run for each 100
    steps, and at most nine. It hardly moves black or white pixels. `boundary` and `hopskipjump` start far
    from the image and are clipped to the budget at the end, so give them a large `eps`.

    Args:
        model: The model to fool, from `load_model` or `wrap`.
        images: The clean images, in any form that `Sentry.fit` takes.
        attack: A name from the table above. The default is `pgd`, or `square` if the model has no gradients.
        eps: The budget in the maximum norm, as a share of the pixel range, such as "4/255" or 0.03. It is
            rounded down to a multiple of 1/255.
        steps: The number of iterations. The table gives the defaults, and with `evade` the default is 100.
        at_input_size: Whether to resize the images to the model's input size first. By default they are
            perturbed at their own size, through the model's resize.
        spare_black: Whether to leave black pixels unchanged. Changes to a black background, as in MNIST, are
            easy to detect, so this makes a harder test for a detector. Not every attack supports it.
        protect: The classes to push images out of, by name or index. Images in other classes are left as they
            are. With `evade`, the default is that sentry's protected classes.
        twin: A differentiable copy of a model that has no gradients, such as the PyTorch original of an ONNX
            file. The attack takes its gradients from the twin, and its success from `model`.
        evade: A sentry with the default detector, fitted on this model. The attack then also aims to get the
            verdict `clean` from that sentry. It must be `pgd`, which takes the easiest class, or `targeted`.
        with_key: Whether the attack may use the secrets of the sentry in `evade`, as one who has its file
            can. They are the key, which seeds the detector's random transformations of each image, and a
            private second model. Without them, the attack still uses everything else in the sentry.
        stand_ins: The models that `transfer` is made on, and that an evading attack aims at if it lacks the
            second model or its gradients. By default they are three public models.
        own_images: The attacker's clean images, on which a patch, a pattern or each stand-in's head is
            trained. The default is `images`. A few hundred make a stronger attack.
        alpha: The false positive rate at which the evaded sentry is assumed to scan.
        seed: The random seed.
        progress: Whether to show a progress bar on standard error.

    Returns:
        A result for each image, in input order, whether or not the attack succeeded.

    Raises:
        ToposentryError: If an image cannot be read.

    Example:
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(10)
        >>> results = attack(digits.model, digits.images, attack="pgd", eps="32/255")
        >>> sum(result.success for result in results) > 5
        True
        >>> int(abs(results[0].image.astype(int) - digits.images[0]).max())
        32
    """
    require_model(model)
    evasion = None if evade is None else Evasion.against(evade, with_key=with_key, alpha=alpha)
    if evade is not None and model is not evade.model:
        evade.fitted.fingerprint.verify(model)
        model = evade.model
    model = with_twin(model, twin)
    options = {"at_input_size": at_input_size, "spare_black": spare_black}
    settings = settings_for(model, evasion, attack, eps, steps, protect, seed=seed, **options)
    if needs_own_images(settings, evasion) and isinstance(images, Iterator) and not is_file_object(images):
        # The images may be read twice.
        images = list(images)
    own = own_inputs(model, images if own_images is None else own_images)
    run, stream = prepare(model, settings, own, stand_ins, evasion), ImageStream(images)
    attacked = list(attack_stream(model, stream, settings, run, progress=progress))
    for file in stream.unreadable:
        raise ToposentryError(f"cannot read {file.path}: {file.reason}")
    return attacked


def own_inputs(model: Model, images: Images) -> OwnImages:
    """Return a function that reads the attacker's own `images` at the model's input size."""

    def read() -> Iterator[Tensor]:
        frames = ImageStream(images).frames(lambda pixels: to_levels(model.preprocess.resize(pixels)))
        return (frame.pixels for frame in frames)

    return read


def attack_stream(
    model: Model, stream: ImageStream, settings: AttackSettings, run: AttackRun, *, progress: bool
) -> Iterator[AttackedImage]:
    """Attack the images of `stream` batch by batch, and yield the results in input order."""
    generator = torch.Generator().manual_seed(settings.seed)
    frames = stream.frames(partial(attackable, model, at_input_size=settings.at_input_size), ahead=2)
    with progress_bar("Attacking", stream.total, shown=progress) as show:
        for batch in batches(model, frames, lambda frame: frame.pixels):
            yield from _attack_batch(model, batch, settings, generator, run)
            show(stream.done)
        show(stream.done)


def attackable(model: Model, pixels: Tensor, *, at_input_size: bool) -> Tensor:
    """Return the uint8 (C, H, W) image that an attack starts from, with a grey one expanded if need be."""
    pixels = to_levels(model.preprocess.resize(pixels) if at_input_size else pixels)
    return pixels.expand(max(len(pixels), model.preprocess.channels), -1, -1)


def batches[Item](
    model: Model, items: Iterable[Item], pixels: Callable[[Item], Tensor]
) -> Iterator[list[Item]]:
    """Split `items` into batches to attack. Large images get smaller batches, to limit float32 memory."""
    batch, held, size = list[Item](), 0, model.batch_size // 2
    for item in items:
        batch.append(item)
        held += pixels(item)[0].numel()
        if len(batch) >= size or held >= _BATCH_PIXELS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _attack_batch(
    model: Model,
    frames: list[Frame],
    settings: AttackSettings,
    generator: torch.Generator,
    run: AttackRun,
) -> Iterator[AttackedImage]:
    originals, served = [frame.pixels for frame in frames], find_attack(settings.attack).served
    attacked, before = perturb(model, originals, settings, generator, run)
    with torch.no_grad():
        after = model(
            torch.stack([served(model.preprocess, *pair) for pair in zip(attacked, originals, strict=True)])
        )
    successes = Goal.of(model, before, settings.protect).is_reached(after).tolist()
    similarities = (before.embedding * after.embedding).sum(dim=1).tolist()
    old, new = model.rule.names(before.logits), model.rule.names(after.logits)
    for row, frame in enumerate(frames):
        image = attacked[row].permute(1, 2, 0).contiguous().numpy()
        yield AttackedImage(frame.path, old[row], new[row], successes[row], image, similarities[row])


@torch.inference_mode(False)
def perturb(
    model: Model,
    originals: Sequence[Tensor],
    settings: AttackSettings,
    generator: torch.Generator,
    run: AttackRun,
) -> tuple[list[Tensor], Features]:
    """Attack one batch of uint8 (C, H, W) `originals`. Return the new images, and the originals' results."""
    with torch.no_grad():
        before = features_of(model, originals)
    goal, attacked = Goal.of(model, before, settings.protect), list(originals)
    if rows := goal.is_eligible.nonzero().flatten().tolist():
        options = settings.levels, settings.steps, settings.spare_black, generator
        task = AttackTask(model, [originals[row] for row in rows], goal[rows], *options)
        for row, image in zip(rows, run(task), strict=True):
            attacked[row] = image
    return attacked, before
