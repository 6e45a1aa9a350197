"""Configs in a running picker: loading, reloading, file discovery, and `usher check`."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from fakes import hold, vllm
from gateway import chat
from processes import ANY_PORTS, usher_binary

STOCK = """apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: queue-scorer
- type: kv-cache-utilization-scorer
- type: prefix-cache-scorer
schedulingProfiles:
- name: default
  plugins:
  - {pluginRef: queue-scorer, weight: 2}
  - {pluginRef: kv-cache-utilization-scorer, weight: 2}
  - {pluginRef: prefix-cache-scorer, weight: 3}
"""
READY = "llm_d_epp_ready_endpoints"


def config(*plugins, **fields):
    """Each plugin is its type, or its type and parameters."""
    pairs = [(plugin, {}) if isinstance(plugin, str) else plugin for plugin in plugins]
    declared = [{"type": kind, "parameters": parameters} for kind, parameters in pairs]
    head = {"apiVersion": "llm-d.ai/v1", "kind": "EndpointPickerConfig"}
    return json.dumps({**head, "plugins": declared, **fields})


def swap_in(folder, text):
    """Changes folder/config.yaml as the kubelet changes a mounted ConfigMap."""
    version = folder / f"..v{len(list(folder.iterdir()))}"
    version.mkdir()
    (version / "config.yaml").write_text(text)
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")
    if not (folder / "config.yaml").exists():
        (folder / "config.yaml").symlink_to("..data/config.yaml")
    return folder / "config.yaml"


def run(*arguments):
    return subprocess.run([usher_binary(), *arguments], capture_output=True, text=True, timeout=30)


def test_the_stock_config_runs_and_the_flag_replaces_it(fake, gateway):
    # Upstream's scorers do not read the running gauge.
    short_queue, less_work = fake(vllm(waiting=1, running=50)), fake(vllm(waiting=2))
    for flags, expected in [([], short_queue), (["--policy=usher"], less_work)]:
        usher = gateway([short_queue, less_work], "--config-text", STOCK, *flags)
        usher.await_metric(READY, 2)
        assert usher.destinations() == {expected.address}
        assert usher.picker.output().count("add --policy=usher") == (not flags)


def test_a_reload_drops_no_request_and_keeps_counts_and_index(fake, gateway, tmp_path):
    short_queue, empty_cache = fake(vllm(waiting=0, kv=0.9), hold), fake(vllm(waiting=5))

    def choosing_by(scorer):
        weights = [{"pluginRef": scorer}, {"pluginRef": "prefix-cache-scorer", "weight": 0}]
        profiles = [{"name": "default", "plugins": weights}]
        return config(scorer, "prefix-cache-scorer", schedulingProfiles=profiles)

    path = swap_in(tmp_path, choosing_by("queue-scorer"))
    usher = gateway([short_queue, empty_cache], "--config-file", path)
    usher.await_metric(READY, 2)
    held = usher.open(chat("document " * 2000))
    short_queue.answer = empty_cache.answer
    blocks = usher.metric("llm_d_epp_prefix_indexer_size")
    is_done = threading.Event()

    def keep_sending():
        statuses = set()
        while not is_done.wait(0.02):
            statuses.add(usher.send(b"{}").status)
        return statuses

    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(keep_sending)
        try:
            swap_in(tmp_path, choosing_by("kv-cache-utilization-scorer"))
            usher.await_metric("usher_config_reloads_total", 1, result="success")
            swap_in(tmp_path, choosing_by("kv-cache-utilization-scoer"))
            usher.await_metric("usher_config_last_reload_successful", 0)
        finally:
            is_done.set()
        assert traffic.result() == {200}

    usher.picker.expect("keeping the last good one.*did you mean")
    assert usher.metric("llm_d_epp_prefix_indexer_size") == blocks > 0
    usher.await_metric("llm_d_epp_inflight_requests", 1, producer_name="inflight-load-producer")
    assert usher.destinations() == {empty_cache.address}

    swap_in(tmp_path, config(("prefix-cache-scorer", {"blockSizeTokens": 256})))
    usher.await_metric("usher_config_last_reload_successful", 1)
    assert usher.metric("llm_d_epp_prefix_indexer_size") == 0
    short_queue.release.set()
    assert held.read().endswith(b"[DONE]\n\n")
    usher.await_metric("llm_d_epp_inflight_requests", 0)


def test_file_discovery_follows_its_file(fake, gateway, tmp_path):
    a, b = fake(), fake()
    path = tmp_path / "endpoints.yaml"

    def write(role_of_a, *more):
        first = {"name": "a", "address": "localhost", "port": a.port}
        first["labels"] = {"llm-d.ai/role": role_of_a}
        path.write_text(json.dumps({"endpoints": [first, *more]}), encoding="utf-8-sig")

    write("decode")
    discovery = ("file-discovery", {"path": str(path), "watchFile": True})
    layer = {"discovery": {"endpoints": {"pluginRef": "file-discovery"}}}
    usher = gateway(None, "--config-text", config(discovery, "decode-filter", dataLayer=layer))
    usher.await_metric(READY, 1)
    assert usher.destinations() == {a.address}

    write("prefill", {"name": "b", "address": "127.0.0.1", "port": str(b.port)}, {"name": "bad"})
    usher.await_metric(READY, 2)
    assert usher.destinations() == {b.address}
    assert usher.metric("llm_d_epp_scheduler_attempts_total", endpoint_name="a") == 10

    path.write_text("endpoints: [")
    usher.picker.expect("keeping the last good endpoints")
    assert usher.destinations() == {b.address}


def test_a_reload_waits_for_a_file_that_it_refers_to(fake, gateway, tmp_path):
    def listing(name):
        discovery = ("file-discovery", {"path": str(tmp_path / name)})
        return config(discovery, dataLayer={"discovery": {"pluginRef": "file-discovery"}})

    (tmp_path / "early").write_text("endpoints: []")
    usher = gateway(None, "--config-file", swap_in(tmp_path, listing("early")))
    swap_in(tmp_path, listing("late"))
    usher.await_metric("usher_config_last_reload_successful", 0)
    (tmp_path / "late").write_text(f"endpoints: [{{address: 127.0.0.1, port: {fake().port}}}]")
    usher.await_metric(READY, 1)
    assert usher.metric("usher_config_last_reload_successful") == 1


def test_a_config_names_the_metrics_and_where_they_are(fake, gateway, tmp_path):
    def pages(handler):
        handler.whole(200, 'jobs{state="queued"} 4' if handler.path == "/x/metrics" else "other 1")

    engine = {"name": "mine", "queuedRequestsSpec": "jobs{state=queued}"}
    extractor = ("core-metrics-extractor", {"defaultEngine": "mine", "engineConfigs": [engine]})
    broken = fake(lambda handler: handler.whole(500, ""))
    usher = gateway([fake(pages), broken], "--config-file", swap_in(tmp_path, config(extractor)))
    usher.picker.expect("no metric of vLLM")
    usher.picker.expect("HTTP 500")
    for kind in ("poll", "extract"):
        assert usher.metric(f"llm_d_epp_datalayer_{kind}_errors_total") > 0

    swap_in(tmp_path, config(extractor, ("metrics-data-source", {"path": "/x/metrics"})))
    usher.await_metric("llm_d_epp_average_queue_size", 4)


def test_scraping_can_be_turned_off(fake, gateway):
    server = fake()
    text = config("active-request-scorer", dataLayer={"injectDefaults": False})
    assert gateway([server], "--config-text", text).destinations() == {server.address}
    assert server.scrapes == 0


def test_scrapes_can_use_mutual_tls(fake, gateway, mutual_tls):
    tls, paths = mutual_tls
    source = {"scheme": "https", "insecureSkipVerify": False, **paths}
    text = config(("metrics-data-source", source))
    gateway([fake(tls=tls)], "--config-text", text).await_metric(READY, 1)


def test_an_unknown_parameter_warns_at_start_and_fails_the_check(fake, gateway, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        STOCK.replace("- type: queue-scorer", "- type: queue-scorer\n  parameters: {x: 1}")
    )
    usher = gateway([fake()], "--config-file", path)
    usher.picker.expect('"WARN".*config.yaml:5: warning: unknown parameter')
    assert usher.send(chat()).status == 200
    result = run("check", path)
    assert result.returncode == 1 and f"{path}:5: " in result.stderr


def test_check_needs_nothing_that_the_config_refers_to(tmp_path):
    path = tmp_path / "config.json"
    discovery = ("file-discovery", {"path": "/absent/endpoints.yaml"})
    layer = {"discovery": {"pluginRef": "file-discovery"}}
    path.write_text(
        config(discovery, "predicted-latency-scorer", dataLayer=layer), encoding="utf-16"
    )
    for command in (["check", path], ["--config-file", path]):
        refused = run(*command)
        assert refused.returncode == 1 and "lacks the plugin predicted-" in refused.stderr
    checked = run("check", "--policy=usher", path)
    assert checked.returncode == 0 and "1 x usher-cost-scorer" in checked.stdout
    assert (
        "/absent/endpoints.yaml" in run("--config-file", path, "--policy=usher", *ANY_PORTS).stderr
    )
