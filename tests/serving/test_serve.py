import errno
import gc
import hashlib
import io
import json
import logging
import os
import socket
import struct
import subprocess
import sys
import threading
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields

import httpx
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from helpers import noise_images, save_images
from serving import served
from serving.served import Client, answer_on, encoded, in_process, in_thread, wait_until
from toposentry import ImageResult, Monitor, Sentry, wrap
from toposentry.cli.app import app
from toposentry.images import Frame
from toposentry.serving.http import batching, decoding

FORM = "multipart/form-data; boundary=b"
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n%s\r\n'
WHITE = np.full((32, 32), 255, np.uint8)


@pytest.fixture(scope="module")
def file(sentry, tmp_path_factory):
    sentry.save(path := tmp_path_factory.mktemp("serve") / "a.sentry")
    return path


@pytest.fixture(scope="module")
def client(file):
    with in_thread(file, max_mb=2) as client:
        yield client


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.delenv("TOPOSENTRY_TOKEN", raising=False)
    monkeypatch.setattr("toposentry.serving.http.service.POLL_SECONDS", 0.02)
    monkeypatch.setattr(logging.getLogger("toposentry.serve"), "propagate", True)
    yield
    served.HOOKS.clear()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def queued(monkeypatch):
    """A list that grows by one whenever a decoded upload joins those waiting for the model."""
    joined, answer = [], batching.Batcher.answer
    monkeypatch.setattr(batching.Batcher, "answer", lambda *arguments: joined.append(1) or answer(*arguments))
    return joined


@contextmanager
def busy_model(client, pool, image):
    """Keep the model inside its pass over one request."""
    entered, released = threading.Event(), threading.Event()

    def pause(*_):
        entered.set()
        assert released.wait(served.PATIENCE)

    served.HOOKS.append(pause)
    first = pool.submit(client.check, encoded(image))
    assert entered.wait(served.PATIENCE)
    try:
        yield
    finally:
        released.set()
    assert first.result()[0] == 200


def is_white(inputs):
    return inputs.flatten(1).amin(dim=1) > 2


def png_of_size(width, height):
    """A small PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + (png := encoded(WHITE))[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.png", content)
    return file.getvalue()


def test_concurrent_clients_get_a_scan_s_verdicts_and_the_model_s_outputs(
    client, sentry, clean, attacked, pool, tmp_path
):
    paths = save_images(
        tmp_path, images := np.stack([*clean[:40], *np.reshape(attacked[:8], (8, 32, 32, 1))])
    )
    answers = [answer for _, answer in pool.map(client.check, [path.read_bytes() for path in paths])]
    expected = sentry.scan(paths).images
    for name in ("verdict", "prediction", "reason", "recovered"):
        assert [answer[name] for answer in answers] == [getattr(image, name) for image in expected]
    assert {"clean", "attacked"} <= {answer["verdict"] for answer in answers}
    assert [answer["score"] for answer in answers] == pytest.approx(
        [image.score for image in expected], abs=0.01
    )
    inputs = (torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.3) / 0.3
    logits, embeddings = (
        served.network()(inputs),
        torch.nn.functional.normalize(served.network()[:-1](inputs)),
    )
    torch.testing.assert_close(torch.tensor([one["outputs"] for one in answers]), logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        torch.tensor([one["embedding"] for one in answers]), embeddings, atol=1e-3, rtol=0
    )


def test_raw_and_multipart_agree_and_neither_touches_the_disk(client, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", os.devnull)
    content = encoded(noise_images(1, 700, 700)[0])
    assert len(content) > 2**20
    form = httpx.Request("POST", "/", files={"any": ("a.png", content)})
    answers = [
        client.check(content, Content_Type="application/x-www-form-urlencoded"),
        client.check(iter([content[:99], content[99:]])),
        client.check(content, Connection="Upgrade", Upgrade="h2c"),
        client.check(form.read(), Content_Type=form.headers["content-type"]),
    ]
    assert [status for status, _ in answers] == [200] * 4
    assert len({answer["score"] for _, answer in answers}) == 1


def test_an_animation_gets_its_most_suspicious_frame(client, sentry, clean, attacked):
    content = encoded(*clean[:17], attacked[0], clean[17])
    (status, answer), expected = client.check(content), sentry.check(content)
    assert (status, answer["frames"], answer["frame"], answer["verdict"]) == (200, 19, 17, "attacked")
    assert answer["outputs"] == pytest.approx(expected.outputs, abs=1e-3)


@pytest.mark.parametrize(
    ("body", "kind", "status", "cause"),
    [
        (lambda png: b"", "image/png", 400, "empty"),
        (lambda png: b"", FORM, 400, "empty"),
        (lambda png: PART % b"" + b"--b--\r\n", FORM, 400, "empty"),
        (lambda png: PART % png * 2 + b"--b--\r\n", FORM, 400, "several parts"),
        (lambda png: PART % png, FORM, 400, "cut short"),
        (lambda png: png, FORM, 400, "malformed"),
        (lambda png: png, "multipart/form-data", 400, "no boundary"),
        (lambda png: png + bytes(8 << 20), "image/png", 413, "2 MiB"),
        (lambda png: iter([png, *[bytes(1 << 20)] * 8]), "image/png", 413, "2 MiB"),
        (lambda png: png_of_size(10_000, 9_000), "image/png", 413, "pixels"),
        (lambda png: png_of_size(60_000, 60_000), "image/png", 413, "pixels"),
        (lambda png: encoded(*noise_images(257, 2, 2)), "image/png", 413, "257 frames"),
        (lambda png: b"http://127.0.0.1/a.png", "text/plain", 415, "URLs are not fetched"),
        (lambda png: b'{"url": "a.png"}', "application/json", 415, "JSON is not read"),
        (lambda png: b"<svg></svg>", "image/svg+xml", 415, "SVG"),
        (zipped, "application/zip", 415, "zip"),
        (lambda png: png[:100], "image/png", 422, "truncated"),
        (lambda png: encoded(np.zeros((2, 900), np.uint8)), "image/png", 422, "aspect"),
    ],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_body_gets_its_status_and_cause(client, clean, body, kind, status, cause):
    # With "close", the server must read the rest of a long body, or the client would see only a reset.
    found, answer = client.check(body(encoded(clean[0])), Content_Type=kind, Connection="close")
    assert (found, answer.keys()) == (status, {"error", "detail"})
    assert cause in answer["detail"]


def test_a_declared_size_is_refused_before_the_body_comes(client):
    assert answer_on(client.begin(10**12))[0] == 413


def test_a_slow_body_times_out(file):
    with in_thread(file, timeout=0.1) as client:
        status, answer = answer_on(client.begin(100, b"\x89PNG"))
    assert (status, answer["error"]) == (408, "too-slow")


def test_waiting_requests_share_a_batch_and_overload_is_refused_at_once(file, clean, pool, queued):
    with in_thread(file, queue=6) as client:
        stalled = [client.begin(100, b"\x89PNG") for _ in range(8)]
        with busy_model(client, pool, clean[0]):
            waiting = [pool.submit(client.check, encoded(image)) for image in clean[1:6]]
            wait_until(lambda: len(queued) == 6)
            response = client.request("POST", "/v1/check", encoded(clean[6]))
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
            assert client.request("GET", "/healthz").status == 200
        assert [future.result()[0] for future in waiting] == [200] * 5
        metrics = client.metrics()
        assert (metrics["batch_size_count"], metrics["batch_size_sum"]) == (2, 6)
        assert (metrics["requests_total 200"], metrics["requests_total 503"]) == (6, 1)
        for connection in stalled:
            connection.close()
        wait_until(lambda: client.metrics()["requests_total 499"] == 8)


def test_unfinished_bodies_hold_no_more_than_a_full_queue(file, clean):
    with in_thread(file, queue=2, max_mb=0.01) as client:
        stalled = [client.begin(10_480, bytes(10_470)) for _ in range(2)]
        wait_until(lambda: client.check(b"x" * 100)[0] == 503)
        for connection in stalled:
            connection.close()
        wait_until(lambda: client.check(encoded(clean[0]))[0] == 200)


def test_a_client_that_leaves_frees_its_place_and_is_not_scored(file, clean, pool, queued):
    with in_thread(file, queue=2) as client:
        with busy_model(client, pool, clean[0]):
            with client.begin(len(content := encoded(clean[1])), content):
                wait_until(lambda: len(queued) == 2)
            wait_until(lambda: client.metrics()["requests_total 499"] == 1)
            later = pool.submit(client.check, encoded(clean[2]))
            wait_until(lambda: len(queued) == 3)
        assert later.result()[1]["stream"]["number"] == 2
        assert client.metrics()["batch_size_sum"] == 2


@pytest.mark.parametrize(("fault", "status"), [("exception", 500), ("nan", 422)])
def test_an_image_that_breaks_the_model_spoils_no_other(client, sentry, clean, pool, queued, fault, status):
    def fail_on_white(inputs, output):
        if fault == "exception" and is_white(inputs).any():
            raise RuntimeError("too white")
        return output.masked_fill(is_white(inputs)[:, None], torch.nan)

    bodies = [encoded(clean[1]), encoded(WHITE), encoded(clean[2]), encoded(clean[3], WHITE)]
    with busy_model(client, pool, clean[0]):
        served.HOOKS.append(fail_on_white)
        answers = pool.map(client.check, bodies)
        wait_until(lambda: len(queued) == 5)
    statuses, answers = zip(*answers, strict=True)
    assert statuses == (200, status, 200, status)
    assert answers[2]["score"] == pytest.approx(sentry.check(bodies[2]).score, abs=0.01)
    assert client.request("GET", "/healthz").status == 200


def test_a_broken_model_is_not_ready_until_it_works_again(client, clean):
    served.HOOKS.append(lambda *_: 1 / 0)
    status, answer = client.check(encoded(clean[0]))
    assert (status, client.request("GET", "/healthz").status) == (500, 503)
    assert "ZeroDivisionError" in answer["detail"]
    served.HOOKS.clear()
    assert client.request("GET", "/healthz").status == 200


def test_large_files_that_decode_slowly_hold_up_no_others(file, clean, pool, monkeypatch):
    released, started, decode = threading.Event(), [], decoding._decode

    def slowly(content, resizer, allow_large):
        if allow_large:
            started.append(1)
            assert released.wait(served.PATIENCE)
        return decode(content, resizer, allow_large)

    monkeypatch.setattr(decoding, "_decode", slowly)
    with in_thread(file, queue=40) as client:
        large = [pool.submit(client.check, encoded(*clean[:2])) for _ in range(11)]
        wait_until(lambda: started and any(future.done() for future in large))
        assert (client.check(encoded(clean[0]))[0], len(started)) == (200, 1)
        released.set()
        assert sorted(future.result()[0] for future in large) == [200] * 10 + [503]


def test_a_long_animation_takes_turns_with_other_uploads(client, clean, pool, queued):
    with busy_model(client, pool, clean[0]):
        animation = pool.submit(client.check, encoded(*clean[:30]))
        wait_until(lambda: len(queued) == 2)
        still = pool.submit(client.check, encoded(clean[0]))
        wait_until(lambda: len(queued) == 3)
    assert still.result()[1]["stream"]["number"] < animation.result()[1]["stream"]["number"]


def ruling_out_zero():
    (layers := served.network()).register_forward_hook(
        lambda _, __, output: output.index_fill(1, torch.tensor(0), -torch.inf)
    )
    return layers


def test_a_logit_of_minus_infinity_gives_valid_json(digits, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(served, "ruled_out", ruling_out_zero, raising=False)
    model = wrap(ruling_out_zero(), size=32, mean=0.3, std=0.3, precision="float32", outputs="logits")
    Sentry(model, key=b"k").fit(digits.images[:150], screen=False).save(tmp_path / "a.sentry")
    with in_thread(tmp_path / "a.sentry", f"{served.__name__}:ruled_out") as client:
        status, answer = client.check(encoded(clean[0]))
    assert (status, answer["outputs"][0]) == (200, np.finfo(np.float32).min)
    assert str(np.argmax(answer["outputs"])) == answer["prediction"]


def test_the_alarm_is_a_monitor_s_and_is_logged_and_counted(file, sentry, clean, attacked, caplog):
    bodies = [encoded(image) for image in (*clean[:12], clean[0], *attacked[:10])]
    with in_thread(file) as client:
        answers = [client.check(body)[1] for body in bodies]
        metrics = client.metrics()
    expected = Monitor(sentry).observe(bodies)
    for name in ("number", "counted", "level", "alarm"):
        assert [answer["stream"][name] for answer in answers] == [getattr(one, name) for one in expected]
    alarms = [one.number for one in expected if one.alarm == "attacked"]
    assert metrics["alarms_total attacked"] == len(alarms) > 0
    assert f"ALARM: attacked, at upload {alarms[0]}." in caplog.text
    assert metrics["images_total attacked"] == sum(one.verdict == "attacked" for one in expected)
    assert metrics["request_seconds_count"] == len(bodies)


def test_requests_add_no_series_and_leave_no_image_behind(client, clean):
    before = client.metrics().keys()
    assert client.request("GET", "/docs").status == client.request("GET", "/redoc").status == 404
    wrong_method = client.request("GET", "/v1/check")
    assert (wrong_method.status, wrong_method.headers["Allow"]) == (405, "POST")
    assert json.loads(wrong_method.content)["error"] == "method-not-allowed"
    assert client.check(encoded(clean[0]))[0] == 200
    assert client.metrics().keys() == before
    gc.collect()
    assert not [one for one in gc.get_objects() if type(one) is Frame and one.path == "upload"]


def test_the_schema_describes_every_field_and_status(client, clean):
    schema = json.loads(client.request("GET", "/openapi.json").content)
    described = schema["components"]["schemas"]["Answer"]["properties"].keys()
    assert described == client.check(encoded(clean[0]))[1].keys() >= {one.name for one in fields(ImageResult)}
    responses = schema["paths"]["/v1/check"]["post"]["responses"]
    kinds = {
        status: one["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        for status, one in responses.items()
    }
    refusals = ["400", "401", "403", "408", "413", "415", "422", "500", "503"]
    assert kinds == {"200": "Answer"} | dict.fromkeys(refusals, "Problem")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "[oops"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"X_Forwarded_For": "192.0.2.1"}, 403),
    ],
)
def test_without_a_token_only_local_programs_may_call(client, clean, headers, status):
    assert client.check(encoded(clean[0]), **headers)[0] == status
    assert client.request("GET", "/metrics", **headers).status == status


def test_a_token_is_needed_whenever_it_is_set(file, clean, monkeypatch):
    monkeypatch.setenv("TOPOSENTRY_TOKEN", "secret\n")
    with in_thread(file) as client:
        for wrong in (
            "",
            "Bearer",
            "Bearer secre",
            "Bearer secrets",
            "Basic secret",
            "secret",
            "Bearer s\xe9cret",
        ):
            response = client.request("POST", "/v1/check", encoded(clean[0]), Authorization=wrong)
            assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert [client.request("GET", path).status for path in ("/metrics", "/openapi.json", "/healthz")] == [
            401,
            401,
            200,
        ]
        caller = Client(client.port, {"Authorization": "bearer secret", "Host": "guard.example"})
        assert caller.check(encoded(clean[0]))[0] == 200
        assert caller.metrics()["requests_total 401"] == 7
        assert (
            "security"
            in json.loads(caller.request("GET", "/openapi.json").content)["paths"]["/v1/check"]["post"]
        )


def name_of(content):
    return hashlib.sha256(content).hexdigest()[:12]


@pytest.fixture(scope="module")
def refit(digits, tmp_path_factory):
    """The content of another sentry, which cannot support an alpha of 0.02."""
    Sentry(digits.model, key=b"other").fit(digits.images[:120]).save(
        path := tmp_path_factory.mktemp("refit") / "b"
    )
    return path.read_bytes()


@pytest.mark.parametrize("way", ["rename", "overwrite", "link"])
def test_a_replaced_file_is_loaded_and_no_request_is_dropped(file, refit, clean, pool, tmp_path, way):
    for folder, content in {"old": file.read_bytes(), "new": refit}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.sentry").write_bytes(content)
    (tmp_path / "..data").symlink_to("old")
    (path := tmp_path / "a.sentry").symlink_to("..data/a.sentry")

    def call_until_replaced(image):
        answers = []
        wait_until(
            lambda: (
                answers.append(client.check(encoded(image))) or answers[-1][1].get("sentry") == name_of(refit)
            )
        )
        return answers

    with in_thread(path) as client:
        assert client.check(encoded(clean[0]))[1]["sentry"] == name_of(file.read_bytes())
        callers = pool.map(call_until_replaced, clean[:3])
        if way == "rename":
            (tmp_path / "new/a.sentry").replace(path)
        elif way == "overwrite":
            path.write_bytes(refit)
        else:
            (tmp_path / "..next").symlink_to("new")
            (tmp_path / "..next").replace(tmp_path / "..data")
        answers = [answer for caller in callers for answer in caller]
        wait_until(lambda: client.metrics()["reloads_total loaded"] == 1)
        assert f"sentry_info {name_of(refit)}" in client.metrics()
    assert {status for status, _ in answers} == {200}
    assert sorted(answer["stream"]["number"] for _, answer in answers) == list(range(2, 2 + len(answers)))
    expected = Sentry.load(path, served.MODEL).check(encoded(clean[2]))
    assert answers[-1][1]["score"] == pytest.approx(expected.score, abs=0.01)


def test_a_bad_file_is_refused_while_the_old_one_serves(file, refit, digits, clean, tmp_path, caplog):
    (path := tmp_path / "a.sentry").write_bytes(good := file.read_bytes())
    other = wrap(served.network()[:-1], size=32, mean=0.3, std=0.3, outputs="logits")
    Sentry(other).fit(digits.images[:300], screen=False).save(tmp_path / "c")
    bad = {
        "truncated": good[:-9],
        "checksum": good[:-1] + bytes([good[-1] ^ 1]),
        "too few clean images": refit,
        "its weights differ": (tmp_path / "c").read_bytes(),
        "is not a file": None,
    }
    with in_thread(path, alpha=0.02) as client:
        level = client.check(encoded(clean[0]))[1]["stream"]["level"]
        for cause, content in bad.items():
            path.write_bytes(content) if content else path.unlink()
            wait_until(lambda cause=cause: cause in caplog.text)
            answer = client.check(encoded(clean[0]))[1]
            assert (answer["sentry"], client.metrics()["sentry_stale"]) == (name_of(good), 1)
        path.write_bytes(good)
        wait_until(lambda: client.metrics()["sentry_stale"] == 0)
        assert client.metrics()["reloads_total refused"] >= len(bad)
        stream = client.check(encoded(clean[0]))[1]["stream"]
        assert (stream["counted"], stream["level"]) == (False, level)


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        ("--host 0.0.0.0", None, "TOPOSENTRY_TOKEN"),
        ("--host ::", None, "TOPOSENTRY_TOKEN"),
        ("--host=", None, "TOPOSENTRY_TOKEN"),
        ("--host 0.0.0.0 --ray local", None, "TOPOSENTRY_TOKEN"),
        ("", " ", "is empty"),
        ("--port 70000", None, "cannot listen"),
        ("--queue 0", None, "--queue"),
        ("--max-mb nan", None, "--max-mb"),
        ("--replicas 2", None, "--ray"),
        ("--port 0 --alpha 0.0001", None, "too few clean images"),
        ("--port 0 --run-length 0", None, "run length"),
    ],
)
def test_a_wrong_option_is_refused_before_the_model_loads(file, monkeypatch, options, token, message):
    monkeypatch.setattr("toposentry.serving.http.server.log_to_stderr", lambda: None)
    result = CliRunner().invoke(
        app, ["serve", str(file), "--model", "no:model", *options.split()], env={"TOPOSENTRY_TOKEN": token}
    )
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert message in result.output


def test_a_taken_port_is_one_line_and_needs_no_torch(file):
    program = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    program += "from toposentry.cli import main; main()"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-c", program, "serve", file, "--port", str(taken.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True, timeout=served.PATIENCE)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "False\n", 1)
    assert os.strerror(errno.EADDRINUSE) in result.stderr


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_finishes_the_requests_in_hand(file, clean, pool, tmp_path):
    with in_process(tmp_path, file, "--model", f"{served.__name__}:pausing_network") as (process, port):
        client, content = Client(port), encoded(clean[1])
        half_sent = client.begin(len(content), content[:50])
        assert client.check(b"--b\r\nprivate", Content_Type=FORM)[0] == 400
        (tmp_path / "pause").touch()
        in_model = pool.submit(client.check, encoded(clean[0]))
        wait_until((tmp_path / "paused").exists)
        process.terminate()
        wait_until(lambda: is_refused(port))
        half_sent.sendall(content[50:])
        (tmp_path / "pause").unlink()
        assert (in_model.result()[0], answer_on(half_sent)[0], process.wait(served.PATIENCE)) == (200, 200, 0)
    assert len((tmp_path / "log").read_text().splitlines()) == 1
