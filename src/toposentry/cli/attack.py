"""The `attack` command."""

from pathlib import Path
from typing import Annotated, Any

from toposentry.cli import options
from toposentry.cli.options import flag, option
from toposentry.cli.status import ERROR
from toposentry.errors import ToposentryError


def attack(
    *,
    images: options.Images,
    model: options.ModelName,
    to: Annotated[str | None, option("A new or empty folder. Required.", "DIR", None, "-o")] = None,
    attack: Annotated[
        str | None,
        option(f"One of {options.ATTACK_NAMES}. Default: pgd, or square without gradients.", "NAME"),
    ] = None,
    eps: Annotated[str, option("The budget: the most that any pixel may change.", "X")] = "4/255",
    steps: options.Steps = None,
    at_input_size: options.AtInputSize = False,
    spare_black: Annotated[
        bool, flag("--spare-black", "Leave black pixels, such as a background, alone.")
    ] = False,
    protect: Annotated[
        list[str] | None,
        option("Push images out of this class, and leave others alone. May be repeated.", "CLASS"),
    ] = None,
    twin: options.Twin = None,
    only_successful: Annotated[
        bool, flag("--only-successful", "Write only the images that fool the model.")
    ] = False,
    evade: Annotated[
        str | None, option("Also try to pass this sentry. Takes 100 steps by default.", "FILE", "Evasion")
    ] = None,
    detector: Annotated[
        str | None,
        option("That sentry's detector as package.module:Class, if it is yours.", "CLASS", "Evasion"),
    ] = None,
    without_key: Annotated[
        bool,
        flag("--without-key", "Do not use that file's secret key, or its private second model.", "Evasion"),
    ] = False,
    second_model: Annotated[
        str | None,
        option("That sentry's second model, if it is your own code or has moved.", "MODEL", "Evasion"),
    ] = None,
    stand_in: Annotated[
        list[str] | None,
        option(
            "Make a transfer attack on this model, or aim at it in place of a private second model. May be "
            "repeated. Default: three public models.",
            "MODEL",
        ),
    ] = None,
    own_images: Annotated[
        list[str] | None,
        option(
            "Clean images to train a patch, a pattern or stand-ins on. May be repeated. Default: IMAGES.",
            "IMAGES",
        ),
    ] = None,
    alpha: Annotated[float, option("The alpha that the scan will use.", "A", "Evasion")] = 0.05,
    seed: Annotated[int, option("The seed for the attack's random choices.", "N")] = 0,
    model_options: options.ModelOrOutputOptions,
) -> int:
    """Craft attacked images, to test your own set-up.

    It writes lossless PNG files, and a manifest.json that says which of them fool the model.

    Example: `toposentry attack spare/ --model timm/resnet18.a1_in1k --attack pgd --eps 4/255 -o attacked/`
    """
    folder = Path(model_options.take_destination(to)).expanduser()
    needing = {"without-key": without_key, "second-model": second_model}
    if (attack or "").lower() != "transfer":
        needing["stand-in"] = bool(stand_in)
    if evade is None and (names := [name for name, value in needing.items() if value]):
        raise ToposentryError(f"--{names[0]} needs a sentry to aim at; give --evade FILE")
    from toposentry.attacks.evasion import Evasion, evasion_steps
    from toposentry.attacks.folder import check_unused, save_attacks
    from toposentry.attacks.preparing import needs_own_images, prepare
    from toposentry.attacks.run import own_inputs
    from toposentry.attacks.settings import AttackSettings, settings_for
    from toposentry.attacks.twin import with_twin
    from toposentry.images import ImageStream
    from toposentry.report.terminal import Terminal

    more: dict[str, Any] = {"at_input_size": at_input_size, "seed": seed, "spare_black": spare_black}
    # This reports a wrong setting before the model is downloaded.
    early = AttackSettings.parse(
        attack or "pgd", eps, steps if evade is None else evasion_steps(attack or "pgd", steps), **more
    )
    if own_images and evade is None and not needs_own_images(early):
        raise ToposentryError(f"{early.attack} learns nothing from --own-images; leave that out")
    stream = ImageStream(images)
    check_unused(folder)
    if evade is None:
        loaded, evasion = model_options.load(model), None
    else:
        sentry = model_options.load_sentry(evade, model, second_model, detector)
        loaded, evasion = sentry.model, Evasion.against(sentry, with_key=not without_key, alpha=alpha)
    if twin is not None:
        loaded = with_twin(loaded, model_options.load_twin(twin, loaded))
    settings = settings_for(loaded, evasion, attack, eps, steps, protect, **more)
    run = prepare(loaded, settings, own_inputs(loaded, own_images or images), stand_in, evasion)
    manifest = save_attacks(
        loaded, stream, settings, folder, run, only_successful=only_successful, progress=True
    )
    Terminal().attack(manifest, folder)
    return ERROR if manifest.unreadable else 0
