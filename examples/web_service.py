"""Guard your own web service with one call. This is plain WSGI, and the handler is the same in any framework.

python examples/web_service.py pets.sentry
curl --data-binary @photo.jpg http://127.0.0.1:8000/

For batching, the stream alarm and metrics, let your service call `toposentry serve` instead.
"""

import json
import sys
from wsgiref.simple_server import make_server

from toposentry import Sentry, ToposentryError

MAX_BYTES = 20 << 20


def make_app(sentry: Sentry, alpha: float = 0.01):
    def answer(content: bytes) -> tuple[str, dict[str, str]]:
        try:
            result = sentry.check(content, alpha=alpha)
        except ToposentryError:
            return "415 Unsupported Media Type", {"error": "send an image"}
        # The sender never sees a score, which would help to tune an attack.
        if result.verdict != "clean":
            return "202 Accepted", {"status": "held for review"}
        # The result has the model's `outputs` and `embedding` too, so the model need not run again.
        return "200 OK", {"prediction": result.prediction}

    def app(request, start_response):
        length = request.get("CONTENT_LENGTH", "")
        if length.isdecimal() and int(length) <= MAX_BYTES:
            status, body = answer(request["wsgi.input"].read(int(length)))
        else:
            status, body = "400 Bad Request", {"error": "send one image of at most 20 MiB"}
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(body).encode()]

    return app


if __name__ == "__main__":
    sentry = Sentry.load(sys.argv[1])
    make_server("127.0.0.1", 8000, make_app(sentry, max(0.01, sentry.smallest_alpha))).serve_forever()
