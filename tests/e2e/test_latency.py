"""The latency predictor, behind a real Envoy."""

from pathlib import Path

from fakes import TOKEN
from gateway import chat
from load import send_faultless_load
from processes import Mock

PEERS = Path(__file__).parents[2] / "hack/peers"
ERRORS = "usher_latency_prediction_error_ratio_count"


def test_it_learns_from_streams_and_shows_upstreams_metrics(own, gateway):
    servers = [own(Mock("--speed=5")) for _ in range(2)]
    front = gateway(servers, f"--config-file={PEERS / 'llm-d-latency-slo.yaml'}")
    objectives = ["-H", "x-llm-d-slo-ttft-ms: 0.001", "-H", "x-llm-d-slo-tpot-ms: 60000"]
    shape = ["--prefix-tokens=500", "--question-tokens=100", "--output-tokens=5", "--spread=0"]
    send_faultless_load(
        front.envoy.address, *objectives, *shape, "--requests=12", "--concurrency=2"
    )

    labels = {"plugin_type": "predicted-latency-producer", "model_name": "mock"}
    front.await_metric("llm_d_epp_request_predicted_ttft_seconds_count", 12, **labels)
    assert front.metric(ERRORS, type="ttft") == front.metric(ERRORS, type="e2e") == 12
    assert front.metric("llm_d_epp_request_ttft_prediction_duration_seconds_count") == 12
    assert front.metric("llm_d_epp_request_slo_violation_total", type="ttft") == 12
    assert front.metric("llm_d_epp_request_slo_violation_total", type="tpot") is None
    assert front.metric("llm_d_epp_inference_request_metric", type="predicted_ttft") > 0


def test_the_guides_policy_judges_whole_replies_of_a_bounded_number_of_models(fake, gateway):
    front = gateway([fake()], f"--config-file={PEERS / 'llm-d-latency.yaml'}")
    for number in range(34):
        assert front.send(chat(model=f"model-{number}")).status == 200
    front.await_metric(ERRORS, 34, type="e2e")
    assert front.metric(ERRORS, model_name="other") == 2
    assert front.metric(ERRORS, type="ttft") is None
    assert front.metric("llm_d_epp_request_predicted_ttft_seconds_count") == 34


def test_a_stream_needs_no_usage_and_a_failure_is_not_judged(fake, gateway):
    def answer(handler):
        if b"fail" in handler.body:
            return handler.whole(400, "no")
        handler.begin_events()
        for data in [TOKEN, TOKEN, b"data: [DONE]\n\n", b""]:
            handler.chunk(data)

    front = gateway([fake(answer=answer)], f"--config-file={PEERS / 'llm-d-latency.yaml'}")
    assert [front.send(chat(text, stream=True)).status for text in ("fail", "work")] == [400, 200]
    front.await_metric(ERRORS, 1, type="e2e")
    assert front.metric(ERRORS, type="ttft") == 1
