"""The shipped dashboard, alerts and scaler, and upstream's queries, on a real Prometheus."""

import json
import math
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from gateway import chat
from processes import Mock, Process, fetch, free_port, wait_for
from test_config import config, swap_in
from test_flow_control import enqueue, gated

SHIPPED = Path(__file__).parents[2] / "manifests/monitoring"
DASHBOARD = json.loads((SHIPPED / "dashboard.json").read_text())
RULES = yaml.safe_load((SHIPPED / "alerts.yaml").read_text())["groups"][0]["rules"]
SCALER = yaml.safe_load((SHIPPED / "keda.yaml").read_text())
DEMAND = SCALER["spec"]["triggers"][0]["metadata"]["query"]

JOB = "llama-usher"
VARIABLES = {"$namespace": "default", "$job": JOB, "$model": "m", "$__rate_interval": "1m"}
# These panels have data only in the pools of test_alerts.py.
PANELS_OF_FAULTS = ("Health:", "Holds:", "Predictor:")
# Lints on names that are upstream's: promtool takes the "d" of llm_d for days.
KNOWN_LINT = re.compile(r"llm_d_\w+ metric names should not contain abbreviated units")


@pytest.fixture(autouse=True)
def installed():
    if missing := [name for name in ["prometheus", "promtool"] if not shutil.which(name)]:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"not on PATH: {', '.join(missing)}; Debian's prometheus package has both")


def promtool(*arguments, page=None):
    command = ["promtool", *arguments]
    return subprocess.run(command, input=page, capture_output=True, text=True, timeout=30)


class Prometheus(Process):
    """Labels its targets as the chart's ServiceMonitor would."""

    def __init__(self, folder, ushers, mocks=(), rule_files=()):
        jobs = {job: [usher.picker.metrics_address] for job, usher in ushers.items()}
        jobs["engines"] = [mock.address for mock in mocks]
        scrapes = [
            {
                "job_name": job,
                "static_configs": [{"targets": at, "labels": {"namespace": "default"}}],
            }
            for job, at in jobs.items()
        ]
        # A scrape may take no longer than its interval, and many pools need more time.
        pace = {"scrape_interval": "1s" if rule_files else "500ms", "evaluation_interval": "500ms"}
        settings = {"global": pace, "scrape_configs": scrapes, "rule_files": rule_files}
        (path := folder / "prometheus.yaml").write_text(json.dumps(settings))
        self.address, self.targets = f"127.0.0.1:{free_port()}", len(ushers) + len(mocks)
        super().__init__(
            "prometheus",
            f"--config.file={path}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={self.address}",
        )
        self.expect("ready to receive web requests")

    def query(self, expression):
        """Pairs of labels and value. NaN, which a rate of nothing gives, is not data."""
        reply = fetch(f"http://{self.address}/api/v1/query?{urlencode({'query': expression})}")
        rows = [
            (row["metric"], float(row["value"][1])) for row in json.loads(reply)["data"]["result"]
        ]
        return [(labels, value) for labels, value in rows if math.isfinite(value)]

    def values(self, expression):
        return [value for _, value in self.query(expression)]

    def await_scrape(self):
        fresh = f"timestamp(up) > {time.time()} and up == 1"
        self.until(lambda: len(self.query(fresh)) == self.targets, "a scrape of each target")

    def answers(self, expression, labels):
        """Whether there is data that has these labels: grouping by an absent one is no error."""
        return any(set(labels) <= set(found) for found, _ in self.query(expression))


def dashboard_queries(of_faults=False, variables=VARIABLES):
    """Like the two below, yields each expression with the labels that its reader needs."""

    def expand(text):
        return re.sub(r"\$\w+", lambda variable: variables[variable[0]], text)

    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            yield expand(series), [label]
    for panel in DASHBOARD["panels"]:
        if panel["title"].startswith(PANELS_OF_FAULTS) != of_faults:
            continue
        for target in panel["targets"]:
            yield expand(target["expr"]), re.findall(r"{{(\w+)}}", target["legendFormat"])


def canary_queries():
    page = (SHIPPED.parents[1] / "docs/tasks/swap.md").read_text()
    for expression in re.findall(r"(?s)```promql\n(.*?)```", page)[-1].splitlines():
        yield expression, ["job"]


def upstream_queries():
    """The names and groupings that the Inference Extension's and llm-d's consumers read."""

    def total(series, *labels):
        return f"sum by ({', '.join(labels)}) ({series})", labels

    def rate(name, *labels):
        return total(f"rate({name}[1m])", *labels)

    def p99(name, *labels):
        return f"histogram_quantile(0.99, {rate(f'{name}_bucket', 'le', *labels)[0]})", labels

    objective, flow = "inference_objective_", "inference_extension_flow_control_"
    models, tenants = ["model_name", "target_model_name"], ["priority", "fairness_id"]

    # The Inference Extension's dashboard, and with it three of its four alerts.
    yield rate(f"{objective}request_total", *models, "priority")
    yield rate(f"{objective}request_error_total", *models, "error_code")
    sizes = ["request_sizes", "response_sizes", "input_tokens", "output_tokens"]
    for name in ["request_duration_seconds", *sizes]:
        yield p99(objective + name, *models)
    yield total("inference_pool_average_kv_cache_utilization", "name")
    yield total("inference_pool_average_queue_size", "name")
    yield total("inference_pool_per_pod_queue_size", "name", "model_server_pod")
    for name in ["queue_size", "queue_bytes"]:
        yield total(flow + name, "inference_pool", *models, *tenants)
    yield total(f"{flow}pool_saturation", "inference_pool")
    yield p99(f"{flow}request_queue_duration_seconds", "inference_pool", "outcome", *tenants)
    yield p99(f"{flow}request_enqueue_duration_seconds", "outcome", *tenants)
    yield p99(f"{flow}dispatch_cycle_duration_seconds")
    for name in ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]:
        yield total(f"vllm:{name}", "model_name")
    for name in ["prompt_tokens_total", "generation_tokens_total"]:
        yield rate(f"vllm:{name}", "model_name")

    # Its fourth alert.
    errors, by_model = rate(f"{objective}request_error_total", "model_name")
    yield f"{errors} / {rate(f'{objective}request_total', *by_model)[0]}", by_model

    # Both projects' autoscaling guides. Each must see the load, and not just a series.
    for load in [
        f'sum({flow}queue_size{{inference_pool="default"}})',
        f"sum({objective}running_requests)",
        'sum(llm_d_epp_inflight_requests{namespace="default",producer_name="inflight-load-producer"})',
        'sum(llm_d_epp_flow_control_queue_size{model_name="m"})',
        'sum(llm_d_epp_request_running{model_name="m"})',
        'max(llm_d_epp_flow_control_pool_saturation{inference_pool="default"})',
    ]:
        yield f"{load} > 0", []


def test_each_alert_fires_when_it_should_and_only_then():
    cases = SHIPPED / "alerts.test.yaml"
    for arguments in [
        ("check", "rules", "--lint-fatal", SHIPPED / "alerts.yaml"),
        ("test", "rules", cases),
    ]:
        result = promtool(*arguments)
        assert result.returncode == 0, result.stdout + result.stderr
    covered = {
        (case["alertname"], "exp_alerts" in case)
        for test in yaml.safe_load(cases.read_text())["tests"]
        for case in test["alert_rule_test"]
    }
    assert covered == {(rule["alert"], fires) for rule in RULES for fires in [True, False]}


def test_each_alert_links_to_what_to_look_at_and_what_to_do():
    root = SHIPPED.parents[1]
    for rule in RULES:
        path, anchor = rule["annotations"]["runbook_url"].split("#")
        parts = {part.split()[0]: part for part in (root / path).read_text().split("\n## ")}
        assert anchor == rule["alert"].lower()
        assert "**Look" in parts[rule["alert"]] and "**Do" in parts[rule["alert"]]


def test_the_page_is_well_formed_and_every_query_has_data(own, gateway, valkey, tmp_path):
    mocks = [own(Mock("--speed=2")) for _ in range(2)]
    flags = ["--config-file", swap_in(tmp_path, gated(maxRequests=1))]
    usher = gateway(mocks, *flags, f"--shared-state={valkey().url}")
    prometheus = own(Prometheus(tmp_path, {JOB: usher}, mocks))

    # A rate needs each counter to be scraped, and then to rise.
    streamed = chat(max_tokens=4, stream=True, stream_options={"include_usage": True})
    for _ in range(2):
        statuses = [usher.send(body).status for body in [streamed, chat(max_tokens=10**9), b"{"]]
        assert statuses == [200, 400, 400]
        prometheus.await_scrape()
    for _ in mocks:
        assert usher.open(chat(max_tokens=20_000, stream=True)).status == 200
    enqueue(usher, "waits")
    for _ in range(2):
        assert usher.send(chat()).status == 429
        prometheus.await_scrape()

    queries = [*dashboard_queries(), *canary_queries(), *upstream_queries()]
    assert [query for query in queries if not prometheus.answers(*query)] == []
    assert prometheus.values(DEMAND) == [len(mocks) + 1]

    page = fetch(f"http://{usher.picker.metrics_address}/metrics")
    result = promtool("check", "metrics", page=page)
    lints = (result.stdout + result.stderr).splitlines()
    assert [lint for lint in lints if not KNOWN_LINT.fullmatch(lint)] == []
    assert result.returncode == (3 if lints else 0)


def test_the_scaler_tells_an_idle_pool_from_a_wanted_one_and_a_lost_picker(own, gateway, tmp_path):
    (endpoints := tmp_path / "endpoints.yaml").write_text("endpoints: []")
    empty = config(
        ("file-discovery", {"path": str(endpoints)}),
        featureGates=["flowControl"],
        dataLayer={"discovery": {"pluginRef": "file-discovery"}},
    )
    usher = gateway(None, "--config-text", empty)
    prometheus = own(Prometheus(tmp_path, {JOB: usher}))
    prometheus.await_scrape()
    assert prometheus.values(DEMAND) == [0]

    enqueue(usher, "waits")
    prometheus.await_scrape()
    assert prometheus.values(DEMAND) == [1]

    usher.picker.popen.kill()
    wait_for(lambda: prometheus.values(DEMAND) == [], "empty result")
