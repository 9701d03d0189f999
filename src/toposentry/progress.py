"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def progress_bar(title: str, total: int | None, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if `shown`, and yield a function that sets the number of images done."""
    if not shown:
        yield lambda _: None
        return
    columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    bar = Progress(*columns, console=(console := Console(stderr=True)))
    task = bar.add_task(title, total=total)
    # The live bar is erased on exit and printed again only on success, so an error message stands alone.
    with Live(bar, console=console, transient=True, redirect_stdout=False, refresh_per_second=2):
        yield lambda done: bar.update(task, completed=done)
    console.print(bar)
