"""The Ray actor that holds the `Ledger`. Ray Serve's controller loads this module, so it imports no torch."""

from inspect import isawaitable


class LedgerActor:
    """Runs the methods of one `Ledger` for all the replicas."""

    def __init__(self, run_length: float) -> None:
        from toposentry.serving.http.ledger import Ledger, log_to_stderr

        log_to_stderr()
        self._ledger = Ledger(run_length)

    async def call(self, method: str, *arguments: object) -> object:
        """Return the result of the ledger's `method`."""
        result = getattr(self._ledger, method)(*arguments)
        return await result if isawaitable(result) else result
