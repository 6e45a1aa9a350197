"""Routing by endpoint attributes, topology and pins."""

import json

from fakes import vllm
from gateway import chat
from processes import wait_for
from test_config import config

PIN, PEER = "x-llm-d-pin-host-port", "x-peer-topology"
HOST = "kubernetes.io/hostname"


def gpus(**percents):
    lines = (f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",pod="{pod}"}} {n}\n' for pod, n in percents.items())
    return "".join(lines)


def below(value, attribute, **parameters):
    algorithm = {"type": "threshold", "threshold": {"operator": "LessThan", "value": value}}
    parameters |= {"attribute": attribute, "algorithm": algorithm}
    return "endpoint-attribute-filter", parameters


def await_destinations(usher, *pods):
    expected = {pod.address for pod in pods}

    def destinations():
        return {usher.send(chat()).headers["x-server"] for _ in range(12)}

    wait_for(lambda: destinations() == expected, f"requests to {expected}")


def test_a_busy_gpu_is_avoided_until_its_exporter_falls_silent(fake, gateway, listed, tmp_path):
    first, second, exporter, tokens = fake(), fake(), fake(), set()
    page = gpus(pod0=95, pod1=10)

    def export(handler):
        tokens.add(handler.headers["authorization"])
        handler.whole(200 if page else 500, page)

    exporter.metrics = export
    text = config(
        ("dcgm-data-source", {"port": exporter.port, "interval": "50ms"}),
        "dcgm-extractor",
        below(0.9, "GPUUtilization", producer="dcgm-extractor"),
        dataLayer={
            "sources": [
                {"pluginRef": "dcgm-data-source", "extractors": [{"pluginRef": "dcgm-extractor"}]}
            ]
        },
    )
    (token := tmp_path / "token").write_text("for-model-servers")
    flags = f"--scrape-token-file={token}", "--metrics-staleness-threshold=500ms"
    usher = gateway(None, "--config-text", listed(text, {first: {}, second: {}}), *flags)
    await_destinations(usher, second)
    page = gpus(pod0=10, pod1=95)
    await_destinations(usher, first)
    page = ""
    await_destinations(usher, first, second)
    assert usher.metric("llm_d_epp_datalayer_poll_errors_total", source_type="dcgm-data-source")
    assert tokens == {None}


def test_a_pod_is_measured_and_placed_by_its_node(space, fake, gateway):
    first = fake(host="127.0.0.2")
    second = fake(host="127.0.0.3", port=first.port)
    exporter = fake(gpus(a=95, b=95), host="127.0.0.4")
    fake(gpus(a=10, b=10), host="127.0.0.5", port=exporter.port)
    space.pod("a", "127.0.0.2", node=("node-a", "127.0.0.4"))
    space.pod("b", "127.0.0.3", node=("node-b", "127.0.0.5"))
    space.pool(first.port)
    bindings = {
        "dcgm-data-source": [{"pluginRef": "dcgm-extractor"}],
        "k8s-notification-source": [],
    }
    text = config(
        ("dcgm-data-source", {"port": exporter.port, "useNodeAddress": True}),
        ("k8s-notification-source", {"version": "v1", "kind": "Pod"}),
        *("dcgm-extractor", "topology-extractor", "topology-stamp-handler"),
        below(0.9, "GPUUtilization", producer="dcgm-extractor"),
        dataLayer={"sources": [{"pluginRef": k, "extractors": v} for k, v in bindings.items()]},
    )
    arguments = space.install_chart(metrics={"auth": False}, config=json.loads(text))
    usher = gateway(None, *arguments, env=space.environment("llm-usher"))
    usher.await_metric("llm_d_epp_ready_endpoints", 2)
    await_destinations(usher, second)
    assert usher.send(chat()).headers[PEER] == "host=node-b"


def test_a_custom_metric_steers_requests(fake, gateway):
    hot, cool = fake(vllm() + "celsius 90\n"), fake(vllm() + "celsius 40\n")
    engine = {"name": "vllm", "customMetrics": [{"attributeKey": "heat", "metricSpec": "celsius"}]}
    scorer = {"attributeKey": "heat", "algorithm": {"type": "linear_lower_is_better"}}
    extractor = "core-metrics-extractor", {"engineConfigs": [engine]}
    text = config(extractor, ("endpoint-attribute-scorer", scorer))
    usher = gateway([hot, cool], "--config-text", text)
    await_destinations(usher, cool)
    hot.metrics = vllm() + "celsius -5\n"
    await_destinations(usher, hot)


def test_failed_transfers_are_an_attribute_and_a_metric(fake, gateway):
    failing, sound = fake(vllm() + "vllm:nixl_num_failed_transfers_total 7\n"), fake()
    usher = gateway([failing, sound], "--config-text", config(below(1, "NixlFailedTransfers")))
    usher.await_metric("llm_d_epp_per_endpoint_nixl_failed_transfers_total", 7)
    await_destinations(usher, sound)


def test_a_pin_is_obeyed_only_with_its_screener_and_never_reaches_the_pod(fake, gateway):
    pods = [fake(), fake()]
    pinned = {PIN: pods[1].address}
    usher = gateway(pods, "--config-text", config("endpoint-pin-screener", "random-picker"))
    assert usher.destinations(headers=pinned) == {pods[1].address}
    assert all(PIN not in seen.headers for seen in pods[1].seen)

    outsider = fake()
    refused = usher.send(chat(), headers={PIN: outsider.address})
    reason = refused.headers["x-llm-d-request-dropped-reason"]
    assert (refused.status, reason, outsider.seen) == (503, "rejected-no-endpoints", [])

    plain = gateway(pods, "--config-text", config("random-picker"))
    assert len(plain.destinations(30, headers=pinned)) == 2


def test_a_coordinators_decode_follows_the_stamp_on_its_prefill(fake, gateway, listed):
    places = [(role, host) for role in ("prefill", "decode") for host in "abc"]
    pods = {fake(): {"llm-d.ai/role": role, HOST: host} for role, host in places}
    hosts = {pod.address: labels[HOST] for pod, labels in pods.items()}
    profiles = {"prefill": [], "decode": ["topology-affinity-filter"]}
    text = config(
        *("header-profile-handler", "prefill-filter", "decode-filter", "topology-extractor"),
        ("topology-stamp-handler", {"profileName": "prefill"}),
        ("topology-affinity-filter", {"peerTopologyHeader": PEER}),
        schedulingProfiles=[
            {"name": role, "plugins": [{"pluginRef": name} for name in [f"{role}-filter", *more]]}
            for role, more in profiles.items()
        ],
    )
    usher = gateway(None, "--config-text", listed(text, pods))
    usher.await_metric("llm_d_epp_ready_endpoints", len(pods))
    for _ in range(10):
        prefill = usher.send(chat(), headers={"x-llm-d-epp-profile": "prefill"}).headers
        decode = usher.send(chat(), headers={PEER: prefill[PEER]}).headers
        assert prefill[PEER] == f"host={hosts[prefill['x-server']]}"
        assert (hosts[decode["x-server"]], decode[PEER]) == (hosts[prefill["x-server"]], None)
