"""The `scan` and `watch` commands, which use a fitted sentry."""

import hashlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from toposentry.cli import options
from toposentry.cli.options import flag, option, report_option
from toposentry.cli.outputs import STANDARD_OUTPUT, check_outputs, write_reports
from toposentry.cli.status import INTERRUPTED, VERDICT_STATUS
from toposentry.errors import ToposentryError, import_extra

FittedModel = Annotated[
    str | None, option("The fitted model, if it is your own code or has moved.", "MODEL", None, "--model")
]
FittedDetector = Annotated[str | None, option("Your own fitted detector, as package.module:Class.", "CLASS")]
RunLength = Annotated[float, option("The minimum mean number of images between false alarms.", "N")]


class FailOn(StrEnum):
    """Which verdicts decide the exit status: the batch's alone, or also those of single images."""

    BATCH = "batch"
    IMAGE = "image"


def scan(
    file: options.SentryFile,
    images: options.Images,
    model: FittedModel = None,
    second_model: options.FittedSecondModel = None,
    detector: FittedDetector = None,
    alpha: options.Alpha = 0.05,
    fail_on: Annotated[
        FailOn,
        typer.Option(help="Whether the batch's verdict alone, or any image's too, sets the exit status."),
    ] = FailOn.BATCH,
    json: Annotated[str | None, report_option("the report as JSON")] = None,
    csv: Annotated[str | None, report_option("one row per image as CSV")] = None,
    parquet: Annotated[str | None, report_option("one row per image as Parquet")] = None,
    html: Annotated[str | None, report_option("a self-contained page")] = None,
    device: options.Device = "auto",
    ray: Annotated[
        str | None, option("Scan on a Ray cluster: host:port, auto, or local to start one.", "ADDRESS")
    ] = None,
) -> int:
    """Judge each image, and the batch: clean, attacked or altered.

    Exit status: 0 clean, 1 attacked, 2 error or unreadable files, 3 altered.

    Example: `toposentry scan photos.sentry incoming/ --html report.html`
    """
    if is_default_parquet := bool(ray) and not (json or csv or parquet):
        parquet = time.strftime(f"scan-%Y%m%d-%H%M%S-{os.getpid()}.parquet")
    check_outputs([json, csv, parquet, html], [file, *images])
    if parquet:
        import_extra("pyarrow", "parquet")
    from toposentry.images import ImageStream
    from toposentry.report.terminal import Terminal
    from toposentry.sentry import Sentry

    stream = ImageStream(images)
    with redirect_stdout(sys.stderr):  # Keep whatever the user's model prints out of the report.
        if ray:
            from toposentry.serving.cluster import scan_on_ray

            report = scan_on_ray(
                file,
                stream,
                ray,
                model=model,
                second_model=second_model,
                detector=detector,
                alpha=alpha,
                device=device,
                progress=True,
            )
        else:
            sentry = Sentry.load(file, model, second_model=second_model, detector=detector, device=device)
            if fail_on is FailOn.IMAGE:
                sentry.fitted.per_image()  # This refuses a batch detector, which judges no single image.
            report = sentry.scan(stream, alpha=alpha, progress=True)

    def to_html() -> str:
        from toposentry.report.html import render_html

        return render_html(report)

    uses_stdout = write_reports(
        [(json, report.to_json), (csv, report.to_csv), (parquet, report.to_parquet), (html, to_html)]
    )
    (terminal := Terminal(stderr=uses_stdout)).scan(report)
    if is_default_parquet:
        terminal.say(f"Wrote one row per image to {parquet}; --parquet chooses the name.")
    return VERDICT_STATUS[report.outcome(any_image=fail_on is FailOn.IMAGE)]


def watch(
    file: options.SentryFile,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder that images arrive in.")],
    model: FittedModel = None,
    second_model: options.FittedSecondModel = None,
    detector: FittedDetector = None,
    alpha: options.Alpha = 0.05,
    run_length: RunLength = 10_000,
    output: Annotated[str, option("The file to append the lines to.", "OUT", None, "--output", "-o")] = "-",
    state: Annotated[
        str | None, option("Where to save progress. Default: beside the sentry.", "FILE")
    ] = None,
    settle: Annotated[float, option("How long a file must be unchanged before it is read.", "SECONDS")] = 1.0,
    patience: Annotated[
        float, option("How much longer to wait for a file that is unreadable or keeps changing.", "SECONDS")
    ] = 30.0,
    once: Annotated[bool, flag("--once", "Stop when no file is waiting.")] = False,
    device: options.Device = "auto",
) -> int:
    """Judge images as they arrive, one JSON line each, and raise an alarm when attacks begin.

    It resumes where it stopped. With --once, this run's alarms set the exit status, as for scan. A probing
    alarm gives the same status as attacked.

    Example: `toposentry watch photos.sentry incoming/ -o verdicts.jsonl`
    """
    root = Path(folder).expanduser()
    if not folder or not root.is_dir():
        raise ToposentryError(f"'{folder}' is not a folder; give the one that images arrive in")
    if not (0 <= settle < math.inf and 0 <= patience < math.inf):
        raise ToposentryError("--settle and --patience take seconds, from 0 up")
    state = state or f"{file}.{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:8]}.watch"
    check_outputs([output, state], [file])
    target = sys.stdout.buffer if output in STANDARD_OUTPUT else Path(output).expanduser()
    with ExitStack() as stack, redirect_stdout(sys.stderr), suppress(KeyboardInterrupt):
        stack.enter_context(signal_handler(signal.SIGTERM, signal.default_int_handler))
        # Ignore the SIGHUP that logrotate sends, since the log notices a rotation by itself.
        if hasattr(signal, "SIGHUP"):
            stack.enter_context(signal_handler(signal.SIGHUP, signal.SIG_IGN))
        from toposentry.report.terminal import Terminal
        from toposentry.results import outcome
        from toposentry.sentry import Sentry
        from toposentry.serving.monitor import Monitor
        from toposentry.serving.watch.journal import open_journal
        from toposentry.serving.watch.log import Log
        from toposentry.serving.watch.watching import Watch

        terminal, seen = Terminal(stderr=True), set[str | None]()
        sentry = Sentry.load(file, model, second_model=second_model, detector=detector, device=device)
        monitor = Monitor(sentry, alpha=alpha, run_length=run_length)
        journal = stack.enter_context(open_journal(Path(state).expanduser()))
        log = stack.enter_context(closing(Log(target)))
        names = log.path or output, state, f"{state}-journal", "/dev/stderr"
        own_files = {Path(name).expanduser().resolve() for name in names}
        terminal.say(
            f"Watching {folder}, with {len(journal.done):,} files done. Progress is kept in {state}."
        )
        watching = Watch(monitor, root, journal, log, own_files, settle, patience)
        for arrival in stack.enter_context(closing(watching.run(once=once))):
            alarm = "attacked" if arrival.alarm == "probing" else arrival.alarm
            seen |= {alarm, "incomplete" if arrival.verdict == "unreadable" else None}
            if arrival.verdict == "skipped":
                terminal.skipped(arrival.result.path)
            else:
                terminal.arrival(arrival)
        return VERDICT_STATUS[outcome(seen)]
    # The run was interrupted and may have left files unread, so its status must not mean clean.
    return INTERRUPTED


@contextmanager
def signal_handler(number: signal.Signals, handler: Any) -> Iterator[None]:
    """Handle a signal with `handler` for as long as this context lasts."""
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)
