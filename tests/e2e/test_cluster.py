"""usher in a cluster, with its chart's arguments and under its chart's service account."""

import json
import signal
from urllib.error import HTTPError
from urllib.request import Request

import pytest

import crds
from cluster import manifest
from fakes import TOKEN, hold, vllm
from gateway import await_health, chat, health
from processes import Picker, direct, wait_for
from test_models import await_lists

READY = "inference_pool_ready_pods"
OPEN_METRICS = {"auth": False}


@pytest.fixture
def deploy(space, gateway):
    def start(**values):
        arguments = space.install_chart(**{"metrics": OPEN_METRICS, **values})
        return gateway(None, *arguments, env=space.environment("llm-usher"))

    return start


@pytest.fixture
def pair(fake):
    """Two servers on one port, as two pods would be."""
    first = fake(host="127.0.0.2")
    return first, fake(host="127.0.0.3", port=first.port)


@pytest.fixture
def serving(space, deploy, fake):
    """A gateway whose pool has one ready pod."""
    server = fake()
    space.pod("a", "127.0.0.1")
    space.pool(server.port)
    usher = deploy()
    usher.await_metric(READY, 1)
    await_health(usher.picker)
    return usher, server


def await_destinations(usher, *servers):
    def reached():
        return {usher.send(chat()).headers["x-server"] for _ in range(20)}

    wait_for(lambda: reached() == {server.address for server in servers}, "those destinations", 15)


def model_sent(usher, server, model, headers=None):
    assert json.loads(usher.send(chat(model=model), headers=headers).body)["model"] == model
    return json.loads(server.seen[-1].body)["model"]


def rule(model, **weights):
    targets = [{"modelRewrite": name, "weight": weight} for name, weight in weights.items()]
    return {"matches": [{"model": {"value": model}}], "targets": targets}


def test_a_model_whose_pod_is_not_ready_is_not_answered_by_another(space, deploy, pair):
    a, b = pair
    a.models, b.models = ["m"], ["coder"]
    space.pod("a", "127.0.0.2")
    space.pod("b", "127.0.0.3")
    usher = deploy(pool={"matchLabels": {"app": "llm"}, "targetPorts": [a.port]})
    await_lists(usher, ["m"], ["coder"])
    assert usher.send(chat(model="coder")).headers["x-server"] == b.address
    space.pod("b", "127.0.0.3", ready=False)
    await_lists(usher, ["m"])
    assert usher.send(chat(model="coder")).status == 503
    assert not a.seen


def test_pods_come_and_go(space, deploy, pair):
    a, b = pair
    usher = deploy(pool={"matchLabels": {"app": "llm"}, "targetPorts": [a.port]})
    await_health(usher.picker)
    assert usher.send(chat()).status == 503

    space.pod("a", "127.0.0.2")
    space.pod("b", "127.0.0.3", ready=False)
    await_destinations(usher, a)
    pod = space.pod("b", "127.0.0.3", finalizers=["example.com/keep"])
    await_destinations(usher, a, b)
    space.delete(pod)
    await_destinations(usher, a)
    assert space.get(pod)["metadata"]["deletionTimestamp"]
    space.pod("a", "127.0.0.2", app="other")
    usher.await_metric("llm_d_epp_inflight_requests", None)


def test_a_pool_is_edited_deleted_and_made_again(space, deploy, pair, fake):
    (a, b), second_rank = pair, fake(host="127.0.0.2")
    space.pod("a", "127.0.0.2")
    space.pod("b", "127.0.0.3", app="other")
    space.attach("InferenceModelRewrite", "r", rules=[rule("m", target=1)])
    usher = deploy()
    assert [health(usher.picker, name) for name in ("readiness", "liveness")] == [
        "NOT_SERVING",
        "SERVING",
    ]

    space.pool(a.port, second_rank.port)
    await_destinations(usher, a, second_rank)
    assert usher.metric("llm_d_epp_scheduler_attempts_total", endpoint_name="a-rank-1") > 0
    space.pod("a", "127.0.0.2", annotations={"llm-d.ai/active-ports": str(second_rank.port)})
    await_destinations(usher, second_rank)
    pool = space.pool(a.port, app="other")
    await_destinations(usher, b)

    space.delete(pool)
    await_health(usher.picker, "NOT_SERVING")
    assert usher.send(chat()).status == 503
    space.apply(pool)
    await_health(usher.picker)
    assert model_sent(usher, b, "m") == "target"


def test_selector_mode_and_ipv6(space, deploy, fake):
    try:
        server = fake(host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    space.pod("a", "::1")
    pool = {"selectorOnly": True, "matchLabels": {"app": "llm"}, "targetPorts": [server.port]}
    usher = deploy(pool=pool, replicas=2)
    await_health(usher.picker)
    await_destinations(usher, server)
    assert usher.metric("llm_d_epp_inflight_requests", namespace=space.name) is not None
    usher.await_metric(READY, 1, name="llm-usher")

    flags = ["--endpoint-selector=app in (", "--endpoint-target-ports=1"]
    with pytest.raises(ChildProcessError, match="error: --endpoint-selector: "):
        Picker(*flags, env=space.environment("llm-usher"))


def test_low_priorities_are_shed_at_saturation(space, serving):
    usher, server = serving
    space.attach("InferenceObjective", "batch", priority=-1)
    space.attach("InferenceObjective", "theirs", priority=-1, pool="other")

    def send(objective):
        return usher.send(chat(), headers={"x-gateway-inference-objective": objective})

    server.metrics = vllm(waiting=9)
    wait_for(lambda: send("batch").status == 429, "shedding")
    assert send("batch").headers["retry-after"] == "1"
    assert [send(name).status for name in ("theirs", "unknown")] == [200, 200]
    assert usher.metric("llm_d_epp_request_error_total", priority=-1) == 2

    server.metrics = lambda handler: handler.whole(500, "")
    wait_for(lambda: send("batch").status == 200, "admission by usher's own count")


def test_rewrites_apply_live_from_both_groups_and_a_late_crd(space, serving):
    usher, server = serving
    header = {"x-gateway-model-name-rewrite": "from-header"}
    split = space.attach("InferenceModelRewrite", "split", rules=[rule("m", v1=1, v2=1)])
    wait_for(lambda: model_sent(usher, server, "m") != "m", "the rewrite")
    assert {model_sent(usher, server, "m", header) for _ in range(30)} == {"v1", "v2"}
    assert usher.metric("llm_d_epp_model_rewrite_decisions_total", model_rewrite_name="split") == 31

    space.cluster.install(*crds.optional_kinds(crds.NEW_GROUP))
    space.attach("InferenceModelRewrite", "new", crds.NEW_GROUP, rules=[rule("n", v3=1)])
    wait_for(lambda: model_sent(usher, server, "n") == "v3", "the new group's rewrite")
    assert model_sent(usher, server, "m") != "m"
    space.delete(split)
    wait_for(lambda: model_sent(usher, server, "m", header) == "from-header", "its removal")
    assert usher.picker.output().count("going without InferenceModelRewrite.llm-d.ai") <= 1


def test_routing_outlasts_the_api_server_and_then_catches_up(space, serving, fake):
    usher, server = serving
    space.attach("InferenceModelRewrite", "r", rules=[rule("m", target=1)])
    wait_for(lambda: model_sent(usher, server, "m") == "target", "the rewrite")
    space.cluster.stop()
    try:
        usher.picker.expect("cannot read the pods")
        assert (model_sent(usher, server, "m"), health(usher.picker)) == ("target", "SERVING")
    finally:
        space.cluster.start()
    assert model_sent(usher, server, "m") == "target"
    space.pod("b", "127.0.0.3")
    await_destinations(usher, server, fake(host="127.0.0.3", port=server.port))


def test_metrics_need_a_token_that_may_read_them(space, deploy):
    usher = deploy(metrics={"serviceMonitor": {"enabled": True}})

    def status(picker, token):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        try:
            return direct.open(
                Request(f"http://{picker.metrics_address}/metrics", None, headers)
            ).status
        except HTTPError as error:
            return error.code

    reader, stranger = space.token("llm-usher-metrics"), space.token("llm-usher")
    assert [status(usher.picker, token) for token in (None, "junk", stranger, reader)] == [
        401,
        401,
        403,
        200,
    ]
    unseen = space.token("llm-usher-metrics")
    binding = f"{space.name}:llm-usher"
    space.delete(manifest("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", binding))
    wait_for(
        lambda: status(usher.picker, space.token("llm-usher-metrics")) == 500, "a failed review"
    )
    assert (status(usher.picker, reader), status(usher.picker, unseen)) == (200, 500)


def test_r29_a_leader_hands_over_on_sigterm_and_finishes_its_streams(space, gateway, fake):
    server = fake(answer=hold)
    space.pod("a", "127.0.0.1")
    space.pool(server.port)
    arguments = space.install_chart(replicas=2, drainSeconds=3, metrics=OPEN_METRICS)
    first = gateway(None, *arguments, env=space.environment("llm-usher", "first"))
    await_health(first.picker)
    second = gateway(None, *arguments, env=space.environment("llm-usher", "second"))
    second.await_metric(READY, 1)
    names = ["readiness", "liveness", "inference-extension"]
    assert [health(second.picker, n) for n in names] == [
        "NOT_SERVING",
        "SERVING",
        "SERVICE_UNKNOWN",
    ]

    replies = [first.open(chat())]
    first.picker.popen.terminate()
    first.picker.expect("draining")
    assert [health(first.picker, name) for name in names[:2]] == ["NOT_SERVING", "SERVING"]
    replies.append(first.open(chat()))
    # Sooner than the lease could have expired.
    await_health(second.picker, seconds=12)
    lease = manifest("coordination.k8s.io/v1", "Lease", f"epp-{space.name}-llm.llm-d.ai")
    assert space.get(lease)["spec"]["holderIdentity"].startswith("second_")
    server.release.set()
    assert [reply.read() for reply in replies] == [TOKEN + b"data: [DONE]\n\n"] * 2
    assert first.picker.popen.wait(30) == 0


def test_a_lease_is_taken_only_once_it_expires_and_is_dropped_without_renewal(space, own):
    space.pool(1)
    lease = manifest("coordination.k8s.io/v1", "Lease", f"epp-{space.name}-llm.llm-d.ai")
    space.apply({**lease, "spec": {"holderIdentity": "go-picker", "leaseDurationSeconds": 3}})
    picker = own(Picker(*space.install_chart(replicas=2), env=space.environment("llm-usher")))
    assert space.get(lease)["spec"]["holderIdentity"] == "go-picker"
    await_health(picker)

    space.cluster.server.popen.send_signal(signal.SIGSTOP)
    try:
        await_health(picker, "NOT_SERVING")
    finally:
        space.cluster.server.popen.send_signal(signal.SIGCONT)
    await_health(picker)
