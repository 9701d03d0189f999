"""Starts the HTTP service for the tests, in a thread or in a process, and talks to it."""

import http.client
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import fixed_digits
from cli.processes import child_environment
from toposentry.serving.http.listening import bind
from toposentry.serving.http.server import make_server
from toposentry.serving.http.settings import Settings

MODEL = f"{__name__}:network"
PATIENCE = 180
# The tests' network calls each of these with its input, and takes any result as its output.
HOOKS = []


def network():
    def call_hooks(_, inputs, output):
        for hook in list(HOOKS):
            output = output if (changed := hook(inputs[0], output)) is None else changed
        return output

    (layers := fixed_digits.network()).register_forward_hook(call_hooks)
    return layers


def pausing_network():
    """For a service in another process. It waits while the file `pause` exists, and says so in `paused`.

    Each pass adds a line to a file that is named after the process.
    """

    def pause(*_):
        with Path(f"passes-{os.getpid()}").open("a") as passes:
            print(file=passes)
        if Path("pause").exists():
            Path("paused").touch()
            wait_until(lambda: not Path("pause").exists())

    HOOKS.append(pause)
    return network()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def encoded(*images, form="PNG"):
    first, *others = (Image.fromarray(np.squeeze(image)) for image in images)
    first.save(content := io.BytesIO(), form, save_all=bool(others), append_images=others)
    return content.getvalue()


def strict_json(content):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(content, parse_constant=refuse)


class Client:
    def __init__(self, port, headers=None):
        self.port, self.headers = port, headers or {}

    def request(self, method, path, body=None, **headers):
        """Return the response, with its `content`. Underscores in a header's name become hyphens."""
        headers = self.headers | {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            response.content = response.read()
        return response

    def check(self, body, **headers):
        response = self.request("POST", "/v1/check", body, **headers)
        return response.status, strict_json(response.content)

    def begin(self, length, start=b""):
        """Send a request's headers and the `start` of its body, and return the open socket."""
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(
            b"POST /v1/check HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length + start
        )
        return connection

    def metrics(self):
        """Each sample's value, under its name without `toposentry_` followed by its labels' values."""
        families = text_string_to_metric_families(self.request("GET", "/metrics").content.decode())
        samples = [sample for family in families for sample in family.samples]
        assert all(sample.name.startswith("toposentry_") for sample in samples)
        return {
            " ".join([one.name.removeprefix("toposentry_"), *one.labels.values()]): one.value
            for one in samples
        }


def answer_on(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, strict_json(response.read())


@contextmanager
def in_thread(file, model=MODEL, **options):
    """The service keeps no state, unless the options give it a file or None for the default one."""
    server = make_server(Settings(str(file), model, **{"state": os.devnull} | options))
    with bind("127.0.0.1", 0) as bound:
        bound.listen()
        (thread := threading.Thread(target=server.run, args=[[bound]])).start()
        try:
            yield Client(bound.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def in_process(folder, *arguments, **environment):
    """Run the command in `folder`, with its output in the file `log`, and yield the process and its port."""
    command = [sys.executable, "-m", "toposentry", "serve", "--port", "0", *arguments]
    with (
        (log := folder / "log").open("w") as output,
        subprocess.Popen(
            command, cwd=folder, env=child_environment() | environment, stdout=output, stderr=output
        ) as process,
    ):
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
            found = re.search(r"Serving .* on http://127.0.0.1:(\d+)", log.read_text())
            assert found, log.read_text()
            yield process, int(found[1])
        finally:
            (folder / "pause").unlink(missing_ok=True)
            process.terminate()
