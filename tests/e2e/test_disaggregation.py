"""Requests that span pods. The decode pods really call those that the headers name."""

import json
from http.client import HTTPConnection

import pytest

from fakes import answer_with_usage
from gateway import chat
from test_config import config

PREFILLER, ENCODERS = "x-prefiller-host-port", "x-encoder-hosts-ports"
RANK = "x-data-parallel-host-port"
ALWAYS, WITH_MEDIA = "always-disagg-pd-decider", "always-disagg-multimodal-decider"
HANDLER = ("disagg-profile-handler", {"deciders": {"prefill": ALWAYS, "encode": WITH_MEDIA}})
ROLES = ["encode", "prefill", "decode"]


def as_sidecar(handler):
    helpers = ",".join(handler.headers.get(name, "") for name in (ENCODERS, PREFILLER))
    for address in filter(None, helpers.split(",")):
        connection = HTTPConnection(address, timeout=10)
        try:
            connection.request("POST", handler.path, handler.body)
            status = connection.getresponse().status
        except OSError:
            status = 502
        finally:
            connection.close()
        if status != 200:
            return handler.whole(status, "a helper failed")
    answer_with_usage(handler)


@pytest.fixture
def deploy(fake, gateway, tmp_path):
    """Starts a pod for each of `roles`, with these plugins beside the role filters."""

    def start(roles, plugins, *flags, labels=lambda _: {}, profiles=ROLES):
        pods = [fake(answer=as_sidecar) for _ in roles]
        listed = [
            {"name": f"pod{n}", "address": "127.0.0.1", "port": pod.port}
            | {"labels": {"llm-d.ai/role": role, **labels(n)}}
            for n, (pod, role) in enumerate(zip(pods, roles, strict=True))
        ]
        (path := tmp_path / "endpoints.yaml").write_text(json.dumps({"endpoints": listed}))
        text = config(
            *plugins,
            *(f"{role}-filter" for role in profiles),
            "active-request-scorer",
            ("file-discovery", {"path": str(path)}),
            dataLayer={"discovery": {"pluginRef": "file-discovery"}},
            schedulingProfiles=[
                {"name": role, "plugins": [{"pluginRef": name} for name in names]}
                for role in profiles
                for names in [(f"{role}-filter", "active-request-scorer")]
            ],
        )
        usher = gateway(None, "--config-text", text, *flags)
        usher.await_metric("llm_d_epp_ready_endpoints", len(pods))
        return usher, pods

    return start


@pytest.mark.parametrize("flags", [[], ["--policy=usher"]])
def test_each_stage_reaches_its_pod_and_no_client_names_one(deploy, fake, flags):
    usher, (encoder, prefiller, decoder) = deploy(ROLES, [ALWAYS, WITH_MEDIA, HANDLER], *flags)
    outsider = fake()
    forged = dict.fromkeys([PREFILLER, ENCODERS, RANK], outsider.address)
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    for body in [chat(), chat(image)]:
        reply = usher.send(body, headers=forged)
        assert (reply.status, reply.headers["x-server"]) == (200, decoder.address)
        assert prefiller.seen[-1].body == body
        assert RANK not in decoder.seen[-1].headers
        assert decoder.seen[-1].headers["x-llm-d-prefiller-host-port"] == prefiller.address
    assert ([seen.body for seen in encoder.seen], outsider.seen) == ([chat(image)], [])
    for decision in ["prefill-decode", "encode-prefill-decode"]:
        for prefix in ["llm_d_epp", "llm_d_inference_scheduler"]:
            name = f"{prefix}_disagg_decision_total"
            assert usher.metric(name, model_name="m", decision_type=decision) == 1
    usher.await_metric("llm_d_epp_inflight_requests", 0)


@pytest.mark.parametrize("fault", ["errors", "dies"])
def test_a_broken_prefiller_takes_no_decoder_with_it(deploy, fault):
    roles = ["prefill", "prefill", "decode", "decode"]
    usher, pods = deploy(roles, [ALWAYS, WITH_MEDIA, HANDLER])
    pods[0].answer = lambda handler: handler.whole(500, "")
    if fault == "dies":
        pods[0].die()
    statuses = [usher.send(chat()).status for _ in range(60)]
    assert statuses.count(200) >= 50
    usher.await_metric("usher_endpoint_ejected", 1, endpoint_name="pod0")
    log = [json.loads(line) for line in usher.picker.output().splitlines()]
    assert {line["endpoint"] for line in log if line["message"].startswith("ejected")} <= {"pod0"}


def test_the_older_handlers_split_and_name_the_rank(deploy):
    decider = ("prefix-based-pd-decider", {"nonCachedTokens": 100})
    plugins = [decider, "pd-profile-handler", "prefill-header-handler"]
    usher, (prefiller, decoder) = deploy(ROLES[1:], plugins, profiles=ROLES[1:])
    assert [usher.send(chat("word " * 500)).status for _ in range(2)] == [200, 200]
    assert [seen.headers[PREFILLER] for seen in decoder.seen] == [prefiller.address, None]
    assert usher.metric("llm_d_epp_pd_decision_total", decision_type="decode-only") == 1

    handler = ("data-parallel-profile-handler", {"primaryPort": decoder.port})
    usher, (rank,) = deploy(["decode"], [handler], profiles=["decode"])
    assert usher.destinations(2) == {decoder.address}
    assert decoder.seen[-1].headers[RANK] == rank.address


def test_a_coordinator_names_each_profile_and_stays_on_one_revision(deploy):
    selector = {"name": "r", "headerName": "x-revision", "labelKey": "revision", "mode": "strict"}
    gating = {"mode": "sum", "requireRoles": {"values": ROLES[1:]}}
    gating |= {"revisionLabelKey": "revision", "roleLabelKey": "llm-d.ai/role"}
    screener = {"scope": {"labelSelector": "revision"}, "revisionGating": gating}
    screener["headerSelectors"] = [selector]
    plugins = ["header-profile-handler", ("disaggregatedset-rollout-screener", screener)]
    roles = [*ROLES[1:], *ROLES[1:], "prefill"]
    usher, pods = deploy(roles, plugins, labels=lambda n: {"revision": str(n // 2)})
    for _ in range(10):
        revision = usher.send(chat(), headers={"epp-profile": "prefill"}).headers["x-revision"]
        decoded = usher.send(chat(), headers={"x-revision": revision})
        assert decoded.headers["x-server"] == pods[int(revision) * 2 + 1].address
    assert usher.send(chat(), headers={"x-revision": "2"}).status == 503
    assert usher.send(chat(), headers={"epp-profile": "none"}).status == 400
    assert usher.metric("llm_d_epp_disaggregatedset_strict_header_no_match_total") == 1
    assert usher.metric("llm_d_epp_disaggregatedset_revision_gating_share", revision=1) == 0.5


def test_the_coordinator_of_router_v1_names_its_profile_and_revision(deploy):
    gating = {"mode": "sum", "requiredRoles": ROLES[1:]}
    gating |= {"revisionLabelKey": "revision", "roleLabelKey": "llm-d.ai/role"}
    screener = {"scope": {"labelSelector": "revision"}, "revisionGating": gating}
    plugins = ["header-profile-handler", ("disaggregatedset-rollout-screener", screener)]
    usher, pods = deploy(ROLES[1:] * 2, plugins, labels=lambda n: {"revision": str(n // 2)})
    for _ in range(10):
        prefilled = usher.send(chat(), headers={"x-llm-d-epp-profile": "prefill"})
        revision = prefilled.headers["x-llm-d-disagg-revision"]
        decoded = usher.send(chat(), headers={"x-llm-d-disagg-revision": revision})
        served = [reply.headers["x-server"] for reply in (prefilled, decoded)]
        assert served == [pod.address for pod in pods[int(revision) * 2 :][:2]]
    assert usher.send(chat(), headers={"x-llm-d-disagg-revision": "2"}).status == 503
    assert usher.metric("llm_d_epp_disaggregatedset_strict_revision_no_match_total") == 1
