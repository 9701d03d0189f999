"""`toposentry serve` under load, beside `scan`, as docs/tables/service.md.

    python benchmarks/service.py DATA

`splits.py` says what DATA holds. Run it on a quiet machine. The exit status is 1 if a request gets a wrong
answer. It needs Linux, as it reads memory from /proc.
"""

import http.client
import io
import json
import re
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import splits
import tiny
from pages import parse_arguments, write_section
from subjects import CLIP
from timing import duration
from tiny import sized
from toposentry import ImageResult, Sentry, attack
from toposentry.demo.digits import digit_images, trained_model
from toposentry.evaluation.scoring import KEY
from toposentry.report.tables import Table

CLIENTS = 16
FITTED, ROUNDS, PER_ROUND, ALONE = sized((200, 3, 256, 60), (110, 2, 16, 4))
REQUESTS, STAGES = sized((20_000, 10), (260, 2))
FORM = "multipart/form-data; boundary=b"
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n%s\r\n'
INTRODUCTION = f"""# The HTTP service

`python benchmarks/service.py DATA` writes this page. It starts `toposentry serve` in a process of its own.
Each of the {CLIENTS} clients sends its next request as soon as it has an answer. They share the service's
cores. Times leave out start-up, for `scan` too.
"""


@dataclass(frozen=True)
class Request:
    """A body and its right status. A tuple is sent in chunks, and None is a client that leaves."""

    kind: str
    body: bytes | tuple[bytes, ...] | None
    status: int = 200
    content_type: str = "application/octet-stream"
    expected: ImageResult | None = None


@dataclass(frozen=True)
class Reply:
    status: int
    content: dict
    seconds: float


@contextmanager
def running(file: Path, model: str | None) -> Iterator[tuple[int, int]]:
    """Run the command until the end of the block, and yield its port and its process's id."""
    command = [sys.executable, "-m", "toposentry", "serve", file, "--port", "0", "--max-mb", "1"]
    command += ["--model", model] if model else []
    with (
        (log := file.with_suffix(".log")).open("w") as output,
        subprocess.Popen(command, cwd=file.parent, stderr=output) as process,
    ):
        try:
            while not (found := re.search(r"Serving .*:(\d+)\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield int(found[1]), process.pid
        finally:
            process.terminate()
    assert process.returncode == 0, log.read_text()


def saved(sentry: Sentry, folder: Path, name: str) -> tuple[Path, str | None]:
    """Save a sentry, and return its file and the `--model` with which another process can load it."""
    sentry.save(file := folder / f"{name}.sentry")
    if sentry.model.recipe.source.kind != "code":
        return file, None
    torch.save(sentry.model.network, weights := folder / f"{name}.pt")
    code = f"import torch\ndef load(): return torch.load({str(weights)!r}, weights_only=False)\n"
    (folder / f"saved_{name}.py").write_text(code)
    return file, f"saved_{name}:load"


def send_all(port: int, requests: Sequence[Request], clients: int) -> tuple[list[Reply], float]:
    """Each request's reply, and the seconds that all took. Each client keeps its connection open."""
    own, connections = threading.local(), []

    def connect() -> None:
        own.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        connections.append(own.connection)

    def send(request: Request) -> Reply:
        start = time.perf_counter()
        if request.body is None:
            with socket.create_connection(("127.0.0.1", port)) as leaving:
                leaving.sendall(
                    b"POST /v1/check HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\nhalf"
                )
            return Reply(499, {}, 0)
        own.connection.request("POST", "/v1/check", request.body, {"Content-Type": request.content_type})
        content = (response := own.connection.getresponse()).read()
        return Reply(response.status, json.loads(content), time.perf_counter() - start)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients, initializer=connect) as pool:
        replies = list(pool.map(send, requests))
    taken = time.perf_counter() - start
    for connection in connections:
        connection.close()
    return replies, taken


def metrics(port: int) -> dict[str, float]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return {name: float(value) for name, value in re.findall(r"^toposentry_(\S+) (\S+)$", text, re.MULTILINE)}


def latencies(replies: Sequence[Reply]) -> list[str]:
    """The median and the 99th percentile."""
    return list(map(duration, np.quantile([reply.seconds for reply in replies], [0.5, 0.99])))


def photographs(data: Path, folder: Path) -> Iterator[Table]:
    """`scan` and the service take turns on the same files, so that both meet the same machine."""
    with zipfile.ZipFile(next(data.glob("imagenet-val*.zip"))) as archive:
        names = sorted(name for name in archive.namelist() if not name.endswith("/"))
        chosen = np.random.default_rng(0).permutation(names)[splits.REPORTED["imagenet"]]
        paths = [Path(archive.extract(name, folder)) for name in chosen[: FITTED + ROUNDS * PER_ROUND]]
    labels = (data / "imagenet-labels.txt").read_text(encoding="utf-8").splitlines()
    sentry = Sentry(tiny.load_model(CLIP, labels), key=KEY).fit(paths[:FITTED])
    warm_up, paths = [Request("", path.read_bytes()) for path in paths[:CLIENTS]], paths[FITTED:]
    requests = [Request("", path.read_bytes()) for path in paths]
    scanned, replies, scan_seconds, serve_seconds = [], [], 0.0, 0.0
    with running(*saved(sentry, folder, "clip")) as (port, _):
        send_all(port, warm_up, CLIENTS)
        before = metrics(port)
        for start in range(0, len(paths), PER_ROUND):
            began = time.perf_counter()
            scanned += sentry.scan(paths[start : start + PER_ROUND]).images
            scan_seconds += time.perf_counter() - began
            some, seconds = send_all(port, requests[start : start + PER_ROUND], CLIENTS)
            replies, serve_seconds = replies + some, serve_seconds + seconds
        batches = metrics(port)["batch_size_count"] - before["batch_size_count"]
        alone, alone_seconds = send_all(port, requests[:ALONE], 1)

    def row(title: str, replies: list[Reply], seconds: float, batches: float) -> list[str]:
        same = sum(
            reply.content["verdict"] == image.verdict for reply, image in zip(replies, scanned, strict=False)
        )
        rate = len(replies) / seconds
        shares = (
            f"{rate * scan_seconds / len(paths):.0%}",
            f"{same:,} of {len(replies):,} ({same / len(replies):.1%})",
        )
        return [title, f"{rate:.1f}", *shares, f"{len(replies) / batches:.1f}", *latencies(replies)]

    columns = "Run", "Images/s", "Share of scan's", "Same verdict as scan", "Mean batch", "Median latency"
    rows = [
        ["scan", f"{len(paths) / scan_seconds:.1f}", *[None] * 5],
        row(f"serve, {CLIENTS} clients", replies, serve_seconds, batches),
        row("serve, one client", alone, alone_seconds, len(alone)),
    ]
    flagged = sum(image.verdict != "clean" for image in scanned)
    title = (
        f"{len(paths):,} clean photographs, of which scan flags {flagged}, in {sentry.model.recipe.precision}"
    )
    yield Table(title, [*columns, "99th percentile"], rows)


def as_png(image: np.ndarray) -> bytes:
    Image.fromarray(np.squeeze(image)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def malformed(png: bytes) -> list[Request]:
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        members.writestr("a.png", png)
    return [
        Request("Empty body", b"", 400),
        Request("Two files in a form", PART % png * 2 + b"--b--\r\n", 400, FORM),
        Request("Form cut short", PART % png, 400, FORM),
        Request("Too many bytes, declared", png + bytes(1 << 20), 413),
        Request("Too many bytes, in chunks", (png, *[bytes(1 << 16)] * 16), 413),
        Request(
            "Decompression bomb", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], 413
        ),
        Request("URL", b"http://127.0.0.1/a.png", 415, "text/plain"),
        Request("JSON", b'{"image": "a.png"}', 415, "application/json"),
        Request("Random bytes", np.random.default_rng(0).bytes(5_000), 415),
        Request("Zip archive", archive.getvalue(), 415),
        Request("Truncated image", png[: len(png) // 2], 422),
        Request("Very thin image", as_png(np.zeros((2, 900), np.uint8)), 422),
        Request("Client leaves midway", None, 499),
    ]


def is_right(request: Request, reply: Reply) -> bool:
    """Whether an image got what `scan` gave it, or a malformed request got its status and no verdict."""
    if reply.status != request.status:
        return False
    if (expected := request.expected) is None:
        return request.body is None or reply.content.keys() == {"error", "detail"}
    is_same = (reply.content["verdict"], reply.content["prediction"]) == (
        expected.verdict,
        expected.prediction,
    )
    return is_same and abs(reply.content["score"] - expected.score) < 0.01


def resident_megabytes(process: int) -> int:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) // 1024


def endurance(folder: Path, wrong: list[str]) -> Iterator[Table]:
    images, model = digit_images()[0].permute(0, 2, 3, 1).numpy(), trained_model()
    fitted, others = images[-sized(400, 110) :], images[: sized(1_397, 30)]
    sentry = Sentry(model, key=KEY).fit(fitted)
    attacked = [one.image for one in attack(model, others[: sized(100, 5)], eps="32/255")]
    bodies = [as_png(image) for image in (*others, *attacked)]
    valid = [
        Request("Image, raw", body, expected=result)
        if number % 4
        else Request("Image, in a form", PART % body + b"--b--\r\n", 200, FORM, result)
        for number, (body, result) in enumerate(zip(bodies, sentry.scan(bodies).images, strict=True))
    ]
    bad, random = malformed(bodies[0]), np.random.default_rng(0)
    requests = [bad[number % len(bad)] for number in range(REQUESTS // 10)]
    requests += [valid[row] for row in random.integers(len(valid), size=REQUESTS - len(requests))]
    requests = [requests[row] for row in random.permutation(REQUESTS)]
    replies = []
    with running(*saved(sentry, folder, "digits")) as (port, process):
        stages = [[0, resident_megabytes(process), None, None, None]]
        for start in range(0, REQUESTS, size := REQUESTS // STAGES):
            some, seconds = send_all(port, requests[start : start + size], CLIENTS)
            replies += some
            judged = [reply for reply in some if reply.status == 200]
            stages.append(
                [len(replies), resident_megabytes(process), round(size / seconds), *latencies(judged)]
            )
        counted = metrics(port)
    sent = Counter((request.kind, request.status) for request in requests)
    right = Counter(
        request.kind for request, reply in zip(requests, replies, strict=True) if is_right(request, reply)
    )
    # A client that has left sees no answer, so the service's own count stands for it.
    right[bad[-1].kind] = round(counted['requests_total{status="499"}'])
    wrong += [kind for (kind, _), count in sent.items() if right[kind] != count]
    rows = [
        [kind, str(status), count, right[kind]]
        for (kind, status), count in sorted(sent.items(), key=lambda pair: pair[0][::-1])
    ]
    rows.append(["All", None, REQUESTS, right.total()])
    title = (
        "An image's answer is right if it has the verdict, prediction and score that scan gave. A malformed "
        f"request's is right if it has the status, a cause and no verdict. Of the {len(bodies):,} different "
        f"images, {len(attacked)} are attacked."
    )
    yield Table(title, ["Request", "Status", "Sent", "Right answers"], rows)
    columns = ["Requests so far", "Resident MB", "Requests/s", "Median latency", "99th percentile"]
    yield Table("The service's process over the same run", columns, stages)


def main() -> None:
    arguments, wrong = parse_arguments(__doc__, ["clip-imagenet", "small-cnn"]), []
    with tempfile.TemporaryDirectory() as folder:
        sections = {
            "clip-imagenet": ("CLIP ViT-B/32 on ImageNet", photographs(arguments.data, Path(folder))),
            "small-cnn": (f"A small CNN, and {REQUESTS:,} requests", endurance(Path(folder), wrong)),
        }
        for title, tables in (sections[name] for name in arguments.only):
            print(text := "\n".join(table.markdown() for table in tables), flush=True)
            write_section("service", INTRODUCTION, title, text)
    if wrong:
        sys.exit(f"wrong answers to: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
