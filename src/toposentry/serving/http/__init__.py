"""The HTTP service behind `toposentry serve`, which needs the extra `serve`.

A request passes through `gate` (who may call), `bodies` (read the upload), `decoding` and `batching` (score
it), and is then entered in the `ledger` (the stream alarm and the metrics). `service` ties these together,
and `app` gives them their routes. `server` runs the application on uvicorn, and `replicas` on Ray Serve.
"""

from toposentry.errors import import_extra

for _module in ("fastapi", "prometheus_client", "python_multipart", "uvicorn"):
    import_extra(_module, "serve")
