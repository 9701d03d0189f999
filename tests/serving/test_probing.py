import json
import pickle
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data
from typer.testing import CliRunner

from helpers import save_images, tiny_network
from serving.served import encoded, in_thread
from toposentry import Monitor, Sentry, ToposentryError, wrap
from toposentry.cli.app import app
from toposentry.detectors.views import recompress
from toposentry.sentry.traces import trace_of
from toposentry.serving import probing
from toposentry.serving.probing import ProbingAlarm
from toposentry.serving.watch.journal import open_journal

PHOTO = np.array(Image.fromarray(data.chelsea()).resize((64, 64)))
GREY = np.array(Image.fromarray(PHOTO).convert("L").resize((32, 32)))[:, :, None]


def levels(values):
    return np.clip(np.round(values), 0, 255).astype(np.uint8)


def random_search(image, count, seed=0):
    """Queries that each move a random square by 8 levels. One in four is kept for the next to build on."""
    random, best, side = np.random.default_rng(seed), np.zeros(image.shape), len(image) // 3
    for number in range(count):
        top, left = random.integers(len(image) - side, size=2)
        tried = best.copy()
        tried[top : top + side, left : left + side] = random.choice([-8, 8], image.shape[2])
        best = tried if number % 4 == 0 else best
        yield levels(image + tried)


def opposite_pairs(image, count):
    for noise in np.random.default_rng(0).normal(0, 2, (count // 2, *image.shape)):
        yield from (levels(image + noise), levels(image - noise))


def fixed_camera(image, count):
    return levels(image + np.random.default_rng(0).normal(0, 3, (count, *image.shape)))


def panning(image, count):
    return (
        np.array(Image.fromarray(image).rotate(step / 10, Image.Resampling.BICUBIC)) for step in range(count)
    )


def reposts(image, count):
    qualities = np.random.default_rng(0).permutation(np.arange(99 - count, 99)).tolist()
    return (
        recompress(torch.tensor(image).permute(2, 0, 1), one).permute(1, 2, 0).numpy() for one in qualities
    )


def clock(image, count):
    for digits in np.random.default_rng(0).integers(256, size=(count, 4, 12, 3)):
        (frame := image.copy())[:4, :12] = digits
        yield frame


def traced(image, key=b"key"):
    return trace_of(key, torch.tensor(image).permute(2, 0, 1))


def evidence(images, alarm=None):
    alarm = alarm or ProbingAlarm()
    return [alarm.count(traced(image)) for image in images]


def unrelated(count, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    return coarse.repeat(8, axis=1).repeat(8, axis=2)


def alarms(arrivals):
    return [arrival.number for arrival in arrivals if arrival.alarm == "probing"]


@given(st.integers(4, 70), st.integers(4, 70), st.sampled_from([1, 3]), st.data())
def test_a_trace_shows_one_level_in_one_pixel(height, width, channels, draws):
    image = np.random.default_rng(0).integers(255, size=(height, width, channels), dtype=np.uint8)
    row, column, channel = (draws.draw(st.integers(0, side - 1)) for side in image.shape)
    (changed := image.copy())[row, column, channel] += 1
    expected = np.zeros((3, 8, 8))
    expected[channel if channels == 3 else slice(None), row * 8 // height, column * 8 // width] = 1
    assert np.array_equal(abs(traced(changed).sums - traced(image).sums), expected.reshape(3, 64))


def test_traces_measure_distance_and_need_the_key():
    (other,), own = fixed_camera(PHOTO, 1), traced(PHOTO)
    estimate = np.std((traced(other).sums - own.sums) / own.scale)
    assert estimate == pytest.approx(np.std(other - PHOTO.astype(int)), rel=0.15)
    assert (own.code ^ traced(other).code).bit_count() <= 2
    assert (own.code ^ traced(PHOTO, b"other").code).bit_count() > 16


@pytest.mark.parametrize("queries", [random_search, opposite_pairs])
def test_queries_ring_within_thirty_among_other_images(queries):
    groups = zip(queries(PHOTO, 30), unrelated(120).reshape(30, 4, 64, 64, 3), strict=True)
    found = np.reshape(evidence(chain.from_iterable([query, *others] for query, others in groups)), (30, 5))
    assert (found[:, 0] >= 1).sum() == 1
    assert not found[:, 1:].any()


@pytest.mark.parametrize(
    "copies", [fixed_camera, panning, reposts, clock, lambda image, count: [image] * count]
)
def test_harmless_copies_stay_quiet(copies):
    assert max(evidence(copies(PHOTO, 70))) < 0.5


def test_look_alikes_between_the_queries_do_not_hide_them():
    alarm, found = ProbingAlarm(), []
    for number, query in enumerate(random_search(PHOTO, 30)):
        found.append(alarm.count(trace := traced(query)))
        for shift in range(600):
            sums = trace.sums + np.int16(1_000 + 600 * number + shift)
            alarm._append((trace.code ^ 0b111111, 0, np.zeros(2), sums))
    assert max(found) >= 1


def test_a_blank_picture_that_fades_stays_quiet():
    assert max(evidence(np.full((40, 64, 64, 3), np.arange(40).reshape(-1, 1, 1, 1), np.uint8))) < 1


@pytest.mark.parametrize("picture", [PHOTO, PHOTO[:, :, :1].repeat(3, axis=2)])
def test_queries_that_change_all_channels_alike_ring(picture):
    steps = (query - 128.0 for query in random_search(np.full((64, 64, 1), 128), 30))
    assert max(evidence(levels(picture + step) for step in steps)) >= 1


def test_a_changing_alpha_does_not_hide_queries(sentry):
    alphas = np.random.default_rng(0).integers(200, 255, (30, 1, 1, 1), np.uint8).repeat(32, 1).repeat(32, 2)
    pairs = zip(random_search(GREY, 30), alphas, strict=True)
    assert alarms(Monitor(sentry).observe([encoded(np.dstack(pair)) for pair in pairs]))


def test_the_alarm_waits_while_another_one_is_reported():
    alarm, queries = ProbingAlarm(), list(map(traced, random_search(PHOTO, 32)))
    assert [alarm.count(one, can_ring=False) for one in queries[:30]][-1] >= 1
    assert alarm.count(queries[30]) >= 1 > alarm.count(queries[31])


@pytest.mark.parametrize(("gap", "rings"), [(40, True), (60, False)])
def test_the_window_holds_what_it_says_and_no_more_than_a_block_beyond(monkeypatch, gap, rings):
    monkeypatch.setattr(probing, "WINDOW", 50)
    monkeypatch.setattr(probing, "_BLOCK", 10)
    alarm, queries = ProbingAlarm(), list(random_search(PHOTO, 25))
    evidence([*unrelated(83, seed=1), *queries[:10], *unrelated(gap)], alarm)
    (restored := ProbingAlarm()).restore(alarm.state())
    assert len(alarm.state()) <= 6
    assert (found := evidence(queries[10:], alarm)) == evidence(queries[10:], restored)
    assert (max(found) >= 1) == rings


def test_a_sender_s_queries_ring_among_other_people_s_copies(sentry):
    queries, copies = list(random_search(GREY, 30)), fixed_camera(GREY, 150).reshape(30, 5, 32, 32, 1)
    pooled, named, others = Monitor(sentry), Monitor(sentry), list(range(1, 181, 6))
    arrivals = pooled.observe([[query, *rest] for query, rest in zip(queries, copies, strict=True)])
    assert not alarms(arrivals)
    pairs = zip(queries, copies, strict=True)
    arrivals = chain.from_iterable(named.observe(one, "eve") + named.observe(rest, 7) for one, rest in pairs)
    assert set() < set(alarms(arrivals)) <= set(others)
    assert b"eve" not in pickle.dumps(named.state())
    with pytest.raises(ToposentryError, match="sender is a list"):
        named.observe(GREY, ["eve"])


def test_the_service_rings_across_a_restart_and_keeps_other_files(sentry, tmp_path, caplog):
    sentry.save(file := tmp_path / "a.sentry")
    bodies, answers = [encoded(query) for query in random_search(GREY, 30)], []
    for part in (bodies[:15], bodies[15:]):
        with in_thread(file, state=None) as client:
            answers += [client.check(body, Toposentry_Sender="eve")[1]["stream"] for body in part]
            metrics = client.metrics()
    rung = [number for number, answer in enumerate(answers, 1) if answer["alarm"] == "probing"]
    assert rung == alarms(Monitor(sentry).observe(bodies, "eve"))
    assert metrics["alarms_total probing"] == len(rung) == 1
    assert "ALARM: probing" in caplog.text
    assert (tmp_path / "a.sentry.serve").stat().st_mode & 0o077 == 0
    with pytest.raises(ToposentryError, match="as the service's state"), in_thread(file, state=str(file)):
        pass
    with in_thread(file, state=str(file / "state")) as client:
        assert client.check(bodies[0])[0] == 200
    assert "A restart will clear the alarm on probing" in caplog.text


def test_watch_rings_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(probing, "_BLOCK", 4)
    Sentry(wrap(tiny_network(), size=16, mean=0, std=1)).fit(unrelated(120)).save("a.sentry")
    queries, statuses = list(random_search(PHOTO, 30)), []
    for prefix, part in (("a", queries[:14]), ("b", queries[14:])):
        save_images(Path("in"), part, prefix)
        command = "watch a.sentry in --model helpers:tiny_network -o log --state state --settle 0 --once"
        statuses.append((result := CliRunner().invoke(app, command.split())).exit_code)
    lines = list(map(json.loads, Path("log").read_text().splitlines()))
    assert [line["alarm"] for line in lines].count("probing") == 1
    assert statuses[-1] == 1
    assert "ALARM: probing" in result.stderr
    with open_journal(Path("state")) as journal:
        assert sum(name.startswith("traces.") for name in journal.state()) == 8
