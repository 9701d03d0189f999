import json

import pytest

from helpers import bursts
from toposentry import Monitor, Sentry, ToposentryError, attack


def test_the_alarm_rings_when_attacks_begin_and_not_before(sentry, clean, attacked):
    monitor = Monitor(sentry)
    assert not any(arrival.alarm for arrival in monitor.observe(clean))
    arrivals = [arrival for image in attacked[:10] for arrival in monitor.observe(image)]
    first = next(row for row, arrival in enumerate(arrivals) if arrival.alarm == "attacked")
    assert arrivals[first].level >= 1 > arrivals[0].level
    assert [arrival.number for arrival in arrivals] == list(range(161, 171))


def test_each_image_has_the_verdict_of_a_scan(sentry, clean):
    assert [arrival.result for arrival in Monitor(sentry).observe(clean)] == list(sentry.scan(clean).images)


def test_copies_are_no_independent_evidence(sentry, clean):
    arrivals = Monitor(sentry).observe([[clean[0]] * 20, bursts(clean[:1], 20)])
    assert [arrival.counted for arrival in arrivals] == [True] + [False] * 39
    assert len({arrival.level for arrival in arrivals}) == 1


def test_an_attack_on_an_image_just_seen_counts(sentry, digits, clean):
    monitor, made = Monitor(sentry), attack(digits.model, clean, eps=0.06)
    monitor.observe(clean)
    arrivals = monitor.observe([result.image for result in made if result.success])
    assert sum(arrival.counted for arrival in arrivals) >= 0.9 * len(arrivals) > 0


def test_a_restored_monitor_goes_on_alike(sentry, digits, clean):
    first, second = Monitor(sentry), Monitor(sentry)
    first.observe(clean[:50])
    second.restore(first.state())
    assert second.observe(clean[40:70]) == first.observe(clean[40:70])
    refitted = Monitor(Sentry(digits.model).fit(digits.images[:200]))
    refitted.restore(first.state())
    (arrival,) = refitted.observe(clean[69])
    assert (arrival.number, arrival.counted) == (81, True)


def test_an_unreadable_file_is_an_arrival(sentry, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    line = json.loads(Monitor(sentry).observe(tmp_path / "a.png")[0].to_json())
    assert (line["verdict"], line["counted"]) == ("unreadable", False)


def test_misuse_is_named(sentry, digits):
    with pytest.raises(ToposentryError, match="run length"):
        Monitor(sentry, run_length=float("nan"))
    with pytest.raises(ToposentryError, match="whole batches"):
        Monitor(Sentry(digits.model, "mmd").fit(digits.images[:60]))
