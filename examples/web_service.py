"""Guard a web service with a sentry. This is plain WSGI, and the handler is the same in any framework.

python examples/web_service.py pets.sentry
curl --data-binary @photo.jpg http://127.0.0.1:8000/
"""

import json
import logging
import sys
import tempfile
from pathlib import Path
from wsgiref.simple_server import make_server

from toposentry import Monitor, Sentry, ToposentryError

MAX_BYTES = 20 << 20
log = logging.getLogger("guard")


def make_app(sentry: Sentry, alpha: float = 0.01):
    monitor = Monitor(sentry, alpha=alpha)

    def answer(content: bytes) -> tuple[str, dict[str, str]]:
        # The upload is saved as a file, so that every frame is judged and the limits on size apply.
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "upload")).write_bytes(content)
            try:
                arrivals = monitor.observe(path)
            except ToposentryError:
                return "415 Unsupported Media Type", {"error": "send an image"}
        for arrival in arrivals:
            if arrival.alarm:
                log.error("the stream of uploads looks %s", arrival.alarm)
        # The sender never sees a score, which would help to tune an attack.
        if any(arrival.verdict != "clean" for arrival in arrivals):
            return "202 Accepted", {"status": "held for review"}
        return "200 OK", {"prediction": arrivals[0].result.prediction}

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
