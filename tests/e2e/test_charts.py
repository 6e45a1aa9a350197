"""usher's chart in its other forms, and usher under the Go picker's charts."""

import json
import os
import subprocess
from pathlib import Path
from urllib.request import Request

import pytest
import yaml

import crds
from cluster import CHART, Cluster, Namespace, manifest, tool
from fakes import vllm
from gateway import CHAT, await_health, chat, health, status
from processes import Picker, Process, direct, free_port, wait_for
from test_config import STOCK

UPSTREAM_CRDS = Path(__file__).parents[3] / "shared/upstream/crds"
ROUTER_V1_OBJECTIVES = UPSTREAM_CRDS / "../router-v1.0.0/crds/llm-d.ai_inferenceobjectives.yaml"


def may_read(group, *resources):
    return {"apiGroups": [group], "resources": resources, "verbs": ["get", "watch", "list"]}


def upstream_rights(*optional_groups):
    leases = may_read("coordination.k8s.io", "leases")
    leases["verbs"] += ["create", "update", "patch", "delete"]
    optional = [
        may_read(g, "inferenceobjectives", "inferencemodelrewrites") for g in optional_groups
    ]
    return [may_read("", "pods"), may_read(crds.POOL_GROUP, "inferencepools"), leases, *optional]


POOL = "--pool-name llm --pool-namespace {namespace} --pool-group inference.networking.k8s.io "
COMMON = " --zap-encoder json --config-file {config} --tracing=false"
SGLANG = (
    '--total-queued-requests-metric="sglang:num_queue_reqs" '
    '--total-running-requests-metric="sglang:num_running_reqs" '
    '--kv-cache-usage-percentage-metric="sglang:token_usage" '
    '--cache-info-metric="sglang:cache_config_info" --lora-info-metric '
)
# Split at single spaces, so that two in a row give an empty argument.
UPSTREAM_CHARTS = {
    "gie-sglang": (
        f"{POOL}{SGLANG} --v 1 --metrics-endpoint-auth=false --secure-serving false{COMMON}",
        upstream_rights(crds.OLD_GROUP),
    ),
    "router-replicated": (
        f"{POOL}--ha-enable-leader-election --grpc-health-port 9003{COMMON}",
        upstream_rights(crds.OLD_GROUP, crds.NEW_GROUP),
    ),
    "router-standalone": (
        f"--endpoint-selector app=llm --endpoint-target-ports {{port}}"
        f" --grpc-health-port 9003{COMMON}",
        [may_read("", "pods")],
    ),
}


@pytest.mark.parametrize("chart", UPSTREAM_CHARTS)
def test_the_go_pickers_arguments_and_rights_are_enough(space, gateway, fake, chart):
    idle = fake("sglang:num_queue_reqs 0", host="127.0.0.2")
    busy = fake("sglang:num_queue_reqs 9", host="127.0.0.3", port=idle.port)
    space.pod("a", "127.0.0.2")
    space.pod("b", "127.0.0.3")
    space.pool(idle.port)
    (config := space.folder / "default-plugins.yaml").write_text(STOCK)
    line, rights = UPSTREAM_CHARTS[chart]
    arguments = line.format(namespace=space.name, config=config, port=idle.port).split(" ")
    usher = gateway(None, *arguments, env=space.environment(space.account("epp", *rights)))

    await_health(usher.picker)
    wait_for(lambda: min(idle.scrapes, busy.scrapes) > 1, "scrapes")
    assert usher.destinations() == {idle.address}
    log = usher.picker.output()
    if chart == "gie-sglang":
        assert health(usher.picker, "inference-extension") == "SERVING"
        assert log.count("write --secure-serving=false") == 1
        assert log.count("going without InferenceObjective.llm-d.ai: HTTP 403") == 1


@pytest.mark.parametrize(
    ("provider", "kinds"),
    [
        ("istio", {"DestinationRule"}),
        ("envoy-ai-gateway", {"BackendTrafficPolicy"}),
        ("agentgateway", set()),
        ("nginx-gateway-fabric", set()),
        ("gke", {"HealthCheckPolicy", "GCPBackendPolicy"}),
    ],
)
def test_each_provider_gets_what_it_needs(space, provider, kinds):
    values = {"pool": {"matchLabels": {"app": "llm"}}, "httpRoute": {"gatewayName": "g"}}
    usual = {item["kind"] for item in space.render(**values)}
    items = {item["kind"]: item for item in space.render(provider=provider, **values)}
    assert set(items) - usual == kinds
    (backend,) = items["HTTPRoute"]["spec"]["rules"][0]["backendRefs"]
    pool = items["InferencePool"]
    assert backend["name"] == pool["metadata"]["name"]
    assert pool["spec"]["endpointPickerRef"]["name"] == items["Service"]["metadata"]["name"]
    assert "--secure-serving=false" not in json.dumps(items)
    # Envoy applies a route's filters after the picker, where this would remove usher's own headers.
    stripped = "x-llm-d-prefiller-host-port" in json.dumps(items["HTTPRoute"])
    assert stripped == (provider == "nginx-gateway-fabric")
    if provider == "istio":
        (policy,) = items["DestinationRule"]["spec"]["trafficPolicy"].values()
        assert [setting["port"]["number"] for setting in policy] == [9002]
        named = {**values, "pool": {**values["pool"], "name": "llama"}}
        rules = [
            item["spec"]
            for item in space.render(provider=provider, **named)
            if "host" in item.get("spec", {})
        ]
        # The name is the one in fixtures/istio.json.
        assert rules[0]["host"].startswith("llama-ip-fc5a1047.")
        assert rules[0]["trafficPolicy"]["connectionPool"]["http"]["idleTimeout"] == "4s"


def test_helm_installs_and_upgrades_the_chart_and_refuses_bad_values(space):
    def helm(*settings):
        release = "meta-llama-3.1-70b-instruct-fp8-production"
        command = [tool("helm"), "upgrade", "--install", release, CHART, "-n", space.name]
        command += [f"--set={setting}" for setting in ("pool.matchLabels.app=llm", *settings)]
        environment = {**os.environ, **space.environment("admin")}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    active = ["replicas=3", "sharedState.url=rediss://v:6379", "sharedState.caSecretName=ca"]
    for settings in ([], ["replicas=2", "envoy.enabled=true", "tlsSecretName=mine"], active, []):
        result = helm(*settings)
        assert result.returncode == 0, result.stderr
    for setting in ("replica=3", "pool.targetPorts=8001", "drainSeconds=30s", "provider=nginx"):
        assert "schema" in helm(setting).stderr
    assert "a release of its own" in helm("flags.shadow=true").stderr
    shadow = space.install_chart(pool={"name": "llama"}, flags={"shadow": True})
    assert {"--shadow=true", "--pool-name=llama"} <= set(shadow)


def test_the_sidecar_config_and_flags_work_as_rendered(space, own, fake):
    server = fake()
    space.pod("a", "127.0.0.1")
    arguments = space.install_chart(
        pool={"matchLabels": {"app": "llm"}, "targetPorts": [server.port]},
        envoy={"enabled": True, "address": "127.0.0.1"},
        config=yaml.safe_load(STOCK),
        flags={"policy": "usher", "metrics-max-label-sets": 1_000_000},
    )
    picker = own(Picker(*arguments, env=space.environment("llm-usher")))
    picker.expect("takes the place of queue-scorer")
    await_health(picker)

    port, path = free_port(), space.folder / "envoy.yaml"
    path.write_text(path.read_text().replace("8800", str(port)).replace("9002", str(picker.port)))
    envoy = own(Process(os.environ["USHER_ENVOY"], "-c", path, "--disable-hot-restart"))
    envoy.expect("starting workers")

    def is_served():
        try:
            return direct.open(Request(f"http://127.0.0.1:{port}{CHAT}", chat())).status == 200
        except OSError:
            return False

    wait_for(is_served, "a reply through the sidecar")


def test_conformance_behaviour_is_opt_in(fake, gateway):
    idle, busy = fake(), fake(vllm(waiting=9))
    chosen = {"test-epp-endpoint-selection": busy.address}
    assert gateway([idle, busy]).destinations(headers=chosen) == {idle.address}
    fixture = gateway([idle, busy], env={"USHER_CONFORMANCE": "true"})
    assert fixture.destinations(headers=chosen, path="/primary-gateway-test") == {busy.address}
    reply = fixture.send(chat())
    assert reply.headers["x-server"] == idle.address
    assert reply.headers["x-conformance-test-served-endpoint"].startswith("fail: missing")


@pytest.mark.parametrize("source", ["own", "upstream"])
@pytest.mark.usefixtures("cluster")
def test_v1_objectives_name_their_pools_by_a_list_or_by_labels(
    tmp_path, own, gateway, fake, source
):
    definition = crds.OBJECTIVES_V1
    if source == "upstream":
        if not ROUTER_V1_OBJECTIVES.is_file():
            pytest.skip("../shared is absent")
        definition = yaml.safe_load(ROUTER_V1_OBJECTIVES.read_text())
    space, server = Namespace(own(Cluster(tmp_path)), tmp_path), fake()
    space.cluster.install(definition)
    space.pod("a", "127.0.0.1")
    pool = space.pool(server.port)
    space.attach("InferenceObjective", "older", priority=1)
    tiers = {"key": "tier", "operator": "In", "values": ["gold"]}
    for name, spec in {
        "listed": {"priority": 2, "poolRefs": [{"name": "other"}, {"name": "llm"}]},
        "selected": {"priority": 3, "poolSelector": {"matchExpressions": [tiers]}},
        "theirs": {"priority": 4, "poolRefs": [{"name": "other"}]},
    }.items():
        space.apply(manifest("llm-d.ai/v1", "InferenceObjective", name, spec=spec))
    arguments = space.install_chart(metrics={"auth": False})
    usher = gateway(None, *arguments, env=space.environment("llm-usher"))
    await_health(usher.picker)

    def priority(name):
        usher.send(chat(), headers={"x-llm-d-inference-objective": name})
        return status(usher.picker)["picks"][0]["priority"]

    assert [priority(name) for name in ("older", "listed", "selected", "theirs")] == [1, 2, 0, 0]
    for tier, expected in [("gold", 3), ("tin", 0)]:
        pool["metadata"]["labels"] = {"tier": tier}
        space.apply(pool)
        wait_for(lambda expected=expected: priority("selected") == expected, "the selector")


@pytest.mark.skipif(not UPSTREAM_CRDS.is_dir(), reason="../shared is absent")
@pytest.mark.usefixtures("cluster")
def test_upstreams_own_crds_take_the_chart_and_are_read(tmp_path, own, gateway, fake):
    space = Namespace(own(Cluster(tmp_path)), tmp_path)
    for pattern in ("inference.networking.k8s.io_inferencepools.yaml", "llm-d.ai_*"):
        space.cluster.install(*(yaml.safe_load(p.read_text()) for p in UPSTREAM_CRDS.glob(pattern)))
    server = fake(vllm(waiting=9))
    space.pod("a", "127.0.0.1")
    space.attach("InferenceObjective", "batch", crds.NEW_GROUP, priority=-1)
    rules = [{"targets": [{"modelRewrite": "target"}]}]
    space.attach("InferenceModelRewrite", "all", crds.NEW_GROUP, rules=rules)
    arguments = space.install_chart(
        pool={"matchLabels": {"app": "llm"}, "targetPorts": [server.port]}
    )
    usher = gateway(None, *arguments, env=space.environment("llm-usher"))
    await_health(usher.picker)
    sheddable = {"x-llm-d-inference-objective": "batch"}
    wait_for(lambda: usher.send(chat(), headers=sheddable).status == 429, "shedding")
    usher.send(chat())
    assert json.loads(server.seen[-1].body)["model"] == "target"
