"""The process: its flags, logs, metrics and shutdown."""

import json
import signal
import socket
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from envoy_proxy import Envoy, EnvoyConfig
from fakes import TOKEN, hold, vllm
from gateway import chat, metric
from processes import Picker, fetch, usher_binary, wait_for

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_input_token_histogram_is_exact(fake, gateway):
    def report(handler):
        usage = {"prompt_tokens": json.loads(handler.body)["tokens"]}
        handler.whole(200, json.dumps({"usage": usage}), "application/json")

    usher = gateway([fake(answer=report)])
    for model, target, tokens in [(10, 10, 10), (10, 10, 20), (10, 11, 30), (20, 20, 40)]:
        rewrite = {"x-gateway-model-name-rewrite": f"t{target}"}
        usher.send(chat(model=f"m{model}", tokens=tokens), headers=rewrite)
    page = fetch(f"http://{usher.picker.metrics_address}/metrics")
    assert (FIXTURES / "input_tokens.prom").read_text() in page
    for name in ("inference_objective_input_tokens_sum", "llm_d_epp_request_input_tokens_sum"):
        assert usher.metric(name) == 100


def test_generations_of_names_can_be_chosen(fake, gateway):
    usher = gateway([fake()], "--metrics-generations=llm_d_epp")
    usher.send(chat())
    page = fetch(f"http://{usher.picker.metrics_address}/metrics")
    assert "llm_d_epp_request_total" in page and "inference_" not in page


def test_pool_gauges_leave_out_what_is_unknown(own, fake):
    servers = [fake(vllm(1, 4, 0.25)), fake(vllm(3, "NaN", 0.75)), fake("nothing 1")]
    picker = own(Picker("--endpoints", ",".join(s.address for s in servers), "--pool-name=p"))
    gauge = partial(metric, picker.metrics_address, name="p")
    wait_for(lambda: gauge("inference_pool_ready_pods") == 2, "scrapes")
    assert gauge("inference_pool_average_queue_size") == 2
    assert gauge("inference_pool_average_running_requests") == 4
    assert gauge("llm_d_epp_average_kv_cache_utilization") == 0.5
    assert gauge("llm_d_epp_std_dev_queue_size") == pytest.approx(2**0.5)


def test_one_log_line_names_the_fix_and_a_rotated_token_is_read(own, fake, tmp_path):
    def guarded(handler):
        is_allowed = handler.headers["authorization"] == "Bearer new-key"
        handler.whole(200 if is_allowed else 401, vllm())

    token = tmp_path / "token"
    token.write_text("old-key\n")
    locked, bare = fake(guarded), fake(lambda handler: handler.whole(501, ""))
    picker = own(
        Picker(
            f"--endpoints={locked.address},{bare.address}",
            "--enable-pprof",
            "--kubeconfig=k",
            "--scrape-token-file",
            token,
        )
    )
    wait_for(lambda: min(locked.scrapes, bare.scrapes) >= 3, "retries")
    token.write_text("new-key\r\n", encoding="utf-16")
    wait_for(lambda: metric(picker.metrics_address, "inference_pool_ready_pods") == 1, "scrape")

    messages = [json.loads(line)["message"] for line in picker.output().splitlines()]
    for phrase in [
        "--scrape-token-file",
        "llama.cpp with --metrics",
        "/metrics is open",
        "--kubeconfig has no effect",
        "--enable-pprof",
    ]:
        assert sum(phrase in message for message in messages) == 1
    assert "-key" not in picker.output()


def test_the_config_in_force_includes_the_scrape_flags(own):
    flags = ["--model-server-metrics-path=/m", "--refresh-metrics-interval=2s"]
    own(Picker("--endpoints=", *flags)).expect("scraping http://ENDPOINT/m every 2s")


def test_a_tls_mismatch_is_explained(own):
    for flag, envoy_has_tls in [("--secure-serving", False), ("--secure-serving=false", True)]:
        picker = own(Picker("--endpoints=", flag))
        own(Envoy(EnvoyConfig(picker.port, tls=envoy_has_tls)))
        picker.expect("needs --secure-serving" + ('"' if envoy_has_tls else "=false"))


def test_bind_address_narrows_every_port(own):
    picker = own(Picker("--endpoints="))
    for port in (picker.port, int(picker.metrics_address.rpartition(":")[2])):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))


def test_start_up_errors_name_their_cause(fake):
    taken = fake().port
    for flags, cause in [
        ([], "--endpoints"),
        (["--endpoints=", "--bind-address=127.0.0.1", f"--grpc-port={taken}"], "(--grpc-port)"),
        (["--endpoints=", "--scrape-token-file=absent"], "--scrape-token-file"),
    ]:
        result = subprocess.run(
            [usher_binary(), *flags], capture_output=True, text=True, timeout=30
        )
        assert result.returncode == 1 and cause in result.stderr


def test_bash_completes_commands_and_flags():
    def offers(word):
        script = f"""source <("$0" completions bash)
            COMP_WORDS=(usher {word}) COMP_CWORD=1; _usher usher {word} usher; echo $COMPREPLY"""
        return subprocess.check_output(["bash", "-c", script, usher_binary()], text=True).strip()

    assert (offers("simu"), offers("--shad")) == ("simulate", "--shadow")


@pytest.mark.usefixtures("each_thread_count")
def test_sigterm_lets_open_and_new_requests_finish(fake, gateway):
    server = fake(answer=hold)
    usher = gateway([server], "--drain-timeout=2s")
    replies = [usher.open(chat())]
    usher.picker.popen.terminate()
    usher.picker.expect("draining")
    replies.append(usher.open(chat()))
    with pytest.raises(subprocess.TimeoutExpired):
        usher.picker.popen.wait(2.5)
    server.release.set()
    assert [reply.read() for reply in replies] == [TOKEN + b"data: [DONE]\n\n"] * 2
    assert usher.picker.popen.wait(30) == 0


def test_sigterm_with_no_gateway_needs_no_drain(own):
    picker = own(Picker("--endpoints="))
    picker.popen.terminate()
    assert picker.popen.wait(20) == 0


def test_a_silent_connection_does_not_outlast_the_drain(own):
    picker = own(Picker("--endpoints=", "--secure-serving=false", "--drain-timeout=200ms"))
    own(socket.create_connection(("127.0.0.1", picker.port)))
    picker.popen.terminate()
    assert picker.popen.wait(20) == 0


@pytest.mark.usefixtures("each_thread_count")
def test_open_streams_survive_a_pause_and_mass_aborts(fake, gateway):
    def trickle(handler):
        handler.begin_events()
        while not handler.server.release.wait(0.002):
            handler.chunk(TOKEN)
        handler.chunk(b"data: [DONE]\n\n")
        handler.chunk(b"")

    usher = gateway([server := fake(answer=trickle)])
    replies = [usher.open(chat()) for _ in range(20)]
    usher.picker.popen.send_signal(signal.SIGSTOP)
    try:
        quitters = [usher.connect() for _ in range(1000)]
        for client in quitters:
            client.request("POST", "/v1/completions", b"{", {"content-length": "9"})
        with suppress(subprocess.TimeoutExpired):
            usher.picker.popen.wait(0.5)
        for client in quitters:
            client.close()
    finally:
        usher.picker.popen.send_signal(signal.SIGCONT)
    replies.append(usher.open(chat()))
    server.release.set()
    assert all(reply.read().endswith(b"[DONE]\n\n") for reply in replies)
