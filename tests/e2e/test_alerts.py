"""Each shipped alert, fired on a real Prometheus by a pool that has its fault."""

import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fakes import TOKEN, vllm
from gateway import CHAT, chat
from processes import free_port, wait_for
from test_caches import crowded, turn  # noqa: F401
from test_config import swap_in
from test_delivery import DONE, streaming
from test_faults import fail
from test_flow_control import gated
from test_kv_events import exact, render
from test_latency import PEERS
from test_monitoring import (
    RULES,
    SHIPPED,
    VARIABLES,
    Prometheus,
    dashboard_queries,
    installed,  # noqa: F401
)

SOUND = streaming(TOKEN, TOKEN, DONE)
EXPECTED = {
    "failing": ["HighErrorRatio", "PoolFailing", "ConfigReloadFailing", "SharedStateDisconnected"],
    "empty": ["NoReadyEndpoints", "QueueDropsRequests", "EndpointEjected"],
    "partial": ["ModelUnavailable", "IncompleteReplies", "TokenizerDown", "KvEventsDisconnected"],
    "stalled": ["EndpointStalled"],
    "crowded": ["HoldsRunOut"],
    "erratic": ["LatencyObjectivesMissed", "LatencyPredictionsPoor"],
}


def quickened(folder):
    """The shipped rules, with windows and waits of seconds."""
    text = re.sub(r"\[\d+m\]", "[8s]", (SHIPPED / "alerts.yaml").read_text())
    (path := folder / "alerts.yaml").write_text(re.sub(r"for: \d+m", "for: 1s", text))
    return str(path)


@pytest.fixture
def pools(fake, gateway, valkey, crowded, tmp_path):  # noqa: F811
    """A picker for each job of EXPECTED, and a sound one."""
    pauses = itertools.cycle([0, 0, 0.4])

    def erratic(handler):
        time.sleep(next(pauses))
        SOUND(handler)

    store, hanging, coder = valkey(), fake(answer=SOUND), fake(models=["coder"])
    tokenizer = fake(answer=render)
    (folder := tmp_path / "config").mkdir()
    no_events = {"podDiscoveryConfig": {"socketPort": free_port()}}
    pools = {
        "sound": gateway([fake(answer=SOUND, models=["m"])]),
        "failing": gateway(
            [fake(answer=fail(500))],
            f"--config-file={swap_in(folder, gated(99))}",
            f"--shared-state={store.url}",
        ),
        "empty": gateway(
            [f"127.0.0.1:{free_port()}"], "--config-text", gated(noEndpointRequestTTL="100ms")
        ),
        "partial": gateway(
            [fake(answer=streaming(DONE), models=["m"]), coder],
            "--config-text",
            exact(tokenizer, no_events),
        ),
        "stalled": gateway([hanging, fake(vllm(waiting=9), SOUND)]),
        "erratic": gateway([fake(answer=erratic)], f"--config-file={PEERS}/llm-d-latency-slo.yaml"),
        "crowded": crowded("--max-hold=1s"),
    }
    pools["partial"].await_metric("usher_model_endpoints", 1, target_model_name="coder")
    coder.die()
    tokenizer.die()
    store.stop()
    swap_in(folder, "plugins: [")
    for _ in range(10):
        pools["stalled"].send(chat(stream=True))
    hanging.answer = streaming(TOKEN, TOKEN, hangs=True)
    for _ in range(4):
        pools["stalled"].connect().request("POST", CHAT, chat(stream=True))
    return pools


def test_each_alert_fires_under_its_fault_and_none_for_a_sound_pool(own, pools, tmp_path):
    wanted = {(job, f"Usher{name}") for job, names in EXPECTED.items() for name in names}
    assert {name for _, name in wanted} == {rule["alert"] for rule in RULES}
    prometheus, done = (
        own(Prometheus(tmp_path, pools, [], [quickened(tmp_path)])),
        threading.Event(),
    )

    def keep_sending(job):
        sessions, objective = itertools.count(), {"x-llm-d-slo-ttft-ms": "0.001"}
        while not done.wait(0.2):
            body = turn(next(sessions)) if job == "crowded" else chat(stream=True)
            pools[job].send(body, headers=objective if job == "erratic" else {})

    def fired():
        rows = prometheus.query('max_over_time(ALERTS{alertstate="firing"}[5m])')
        return {(labels["job"], labels["alertname"]) for labels, _ in rows}

    with ThreadPoolExecutor(len(pools)) as threads:
        senders = [threads.submit(keep_sending, job) for job in pools if job != "stalled"]
        try:
            wait_for(lambda: time.sleep(0.5) or wanted <= fired(), "alerts", 90)
        except TimeoutError:
            pytest.fail(f"these did not fire: {wanted - fired()}")
        finally:
            done.set()
    for sender in senders:
        sender.result()
    assert [name for job, name in fired() if job == "sound"] == []
    assert prometheus.values('llm_d_epp_request_total{job="sound"} > 0')

    queries = dashboard_queries(True, {**VARIABLES, "$job": ".*"})
    assert [query for query in queries if not prometheus.answers(*query)] == []
