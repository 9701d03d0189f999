"""Calls into torch-topological and alibi-detect, which need an older Python and torch than toposentry."""

import pickle
import subprocess
import time
from functools import cache
from pathlib import Path
from typing import Any

from timing import WORKER

PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"


@cache
def _worker() -> subprocess.Popen[bytes]:
    """It ends when this process does, as its input then closes."""
    if not PYTHON.exists():
        raise SystemExit("error: the peers are not installed; run this through `make benchmark`")
    script = Path(__file__).with_name("peers_worker.py")
    return subprocess.Popen([PYTHON, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def call(name: str, *arguments: object) -> Any:
    """What the function `name` of `peers_worker.py` returns. Sending the data is left out of its time."""
    start, worker = time.perf_counter(), _worker()
    pickle.dump((name, arguments), worker.stdin)
    worker.stdin.flush()
    answer, taken, megabytes = pickle.load(worker.stdout)
    WORKER.overhead += time.perf_counter() - start - taken
    WORKER.megabytes = max(WORKER.megabytes, megabytes)
    return answer
