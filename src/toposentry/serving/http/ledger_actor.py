"""The Ray actor that holds the `Ledger`. Ray Serve's controller loads this module, so it imports no torch."""

from inspect import isawaitable
from pathlib import Path


class LedgerActor:
    """Runs the methods of one `Ledger` for all the replicas."""

    def __init__(self, run_length: float, state: Path) -> None:
        from toposentry.serving.http.ledger import Ledger, log_to_stderr

        log_to_stderr()
        self._ledger = Ledger(run_length, state)

    async def call(self, method: str, *arguments: object) -> object:
        """Return the result of the ledger's `method`."""
        result = getattr(self._ledger, method)(*arguments)
        return await result if isawaitable(result) else result
