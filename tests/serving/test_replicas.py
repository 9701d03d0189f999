from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import served
from serving.served import Client, encoded, in_process, wait_until
from toposentry import Monitor, Sentry, ToposentryError
from toposentry.serving.http.replicas import build

# Other tests run beside this one. By default Ray lowers its workers' priority, and kills a slow proxy.
BUSY_MACHINE = {"RAY_worker_niceness": "0", "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}


def test_two_replicas_share_one_alarm_follow_the_file_and_finish_their_requests(
    sentry, digits, clean, attacked, tmp_path
):
    sentry.save(tmp_path / "a.sentry")
    bodies = [encoded(image) for image in (*clean[:20], *clean[:5], *attacked[:10])]
    options = f"a.sentry --model {served.__name__}:pausing_network --ray local --replicas 2".split()
    with (
        ThreadPoolExecutor(1) as pool,
        in_process(tmp_path, *options, TOPOSENTRY_TOKEN="secret", **BUSY_MACHINE) as (process, port),
    ):
        client = Client(port, {"Authorization": "Bearer secret"})
        passes = {path: path.stat().st_size for path in tmp_path.glob("passes-*")}
        answers = [client.check(body)[1] for body in bodies]
        assert [path.stat().st_size > size for path, size in passes.items()] == [True, True]
        expected = Monitor(sentry).observe(bodies)
        assert [answer["verdict"] for answer in answers] == [one.verdict for one in expected]
        for name in ("number", "counted", "level", "alarm"):
            assert [answer["stream"][name] for answer in answers] == [getattr(one, name) for one in expected]
        assert [
            Client(port).check(bodies[0])[0],
            client.check(b"hello")[0],
            client.check(bytes(33 << 20))[0],
        ] == [401, 415, 413]
        wait_until(lambda: client.metrics()["requests_total 200"] == len(bodies))
        wait_until(lambda: "ALARM: attacked" in (tmp_path / "log").read_text())

        Sentry(digits.model).fit(digits.images[:120]).save(tmp_path / "a.sentry")
        wait_until(
            lambda: answers[0]["sentry"] not in {client.check(body)[1]["sentry"] for body in bodies[:12]}
        )

        (tmp_path / "pause").touch()
        in_model = pool.submit(client.check, bodies[0])
        wait_until((tmp_path / "paused").exists)
        process.terminate()
        wait_until(lambda: client.request("GET", "/healthz").status != 200)
        (tmp_path / "pause").unlink()
        assert (in_model.result()[0], process.wait(served.PATIENCE)) == (200, 0)


@pytest.mark.parametrize(
    ("arguments", "message"), [({}, "'file'"), ({"file": "a", "token": "b"}, "choose from")]
)
def test_the_builder_names_a_wrong_argument(arguments, message):
    with pytest.raises(ToposentryError, match=message):
        build(arguments)
