"""`usher probe`, on files and on servers."""

import csv
import json
import os
import ssl
import subprocess
from pathlib import Path

import pytest

from fakes import vllm
from processes import Llama, Process, fetch, free_port, usher_binary

ROOT = Path(__file__).parents[2]
FIELDS = ["waiting", "running", "kv_usage", "capacity_tokens", "prefix_hits", "prefix_queries"]
GUFO = ["gufo", 0, 0, 0, None, 38070188, 38283972]
EXPECTED = {"vllm.prom": ["vllm", 0, 12, 0.38, None, 610, 1000], "gufo.prom": GUFO}
EXPECTED["gufo-one-line.prom"] = GUFO
SAVED_FORMS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "twice": lambda text: f"{text}\n{text}".encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "one-line": lambda text: text.replace("\n", " ").encode(),
    "prompt": lambda text: f"me@gpu:~$ curl -s localhost:8000/metrics\n{text}\nme@gpu:~$ ".encode(),
    "root-prompt-one-line": lambda text: f"# curl :8000/metrics {' '.join(text.split())}".encode(),
}


def run(*arguments, **options):
    command = [usher_binary(), "probe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, **options)


def probe(*arguments, **options):
    result = run("--json", *arguments, **options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    return [report[field] for field in ["engine", *FIELDS]]


@pytest.mark.parametrize("name", EXPECTED)
def test_reads_dumps_as_people_save_them(name, tmp_path):
    text = (ROOT / "tests/fixtures" / name).read_text()
    for form, save in SAVED_FORMS.items():
        (tmp_path / form).write_bytes(save(text))
        assert probe(tmp_path / form) == EXPECTED[name], form
    assert probe("-", input=text) == EXPECTED[name]


@pytest.mark.parametrize("folder", ["captures", "public"])
def test_reads_real_engines(folder, fake):
    folder = ROOT.parent / "shared/engines" / folder
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    for row in csv.DictReader((folder / "expected.tsv").read_text().splitlines(), delimiter="\t"):
        expected = [None if row[f] == "-" else pytest.approx(float(row[f]), 1e-4) for f in FIELDS]
        path = folder / row["file"]
        for source in (path, fake(path.read_text()).address):
            assert probe(source)[1:] == expected, row["file"]


def test_takes_any_form_of_address(fake):
    address = fake(vllm(waiting=7)).address
    for form in ["{}", "http://{}", "http://{}/v1/", "http://{}/metrics"]:
        assert probe(form.format(address))[1] == 7
    assert "waiting      7\n" in run(address).stdout


def test_finds_the_text_page_of_trtllm_serve(fake):
    def pages(handler):
        is_text = handler.path == "/prometheus/metrics"
        handler.whole(200, "trtllm_num_requests_waiting 2" if is_text else "[]")

    assert probe(fake(pages).address)[:2] == ["trtllm-serve", 2]


def test_follows_a_redirect_within_the_server(fake):
    def pages(handler):
        if handler.path == "/metrics/":
            return handler.whole(200, vllm(waiting=7))
        handler.send_response(307)
        handler.send_header("location", f"http://{handler.headers['host']}/metrics/")
        handler.send_header("content-length", "0")
        return handler.end_headers()

    assert probe(fake(pages).address)[:2] == ["vllm", 7]


def test_shows_that_a_real_vllm_with_two_ranks_slept():
    path = ROOT / "tests/fixtures/vllm-two-ranks-asleep.prom"
    report = json.loads(run("--json", path).stdout)
    assert report["halted"] == "is asleep" and "the engine is asleep" in run(path).stdout
    ranks = report["ranks"]
    assert [rank["id"] for rank in ranks] == [0, 1]
    assert [part["prefix_hits"] for part in (*ranks, report)] == [64, 128, 192]
    assert 2 * ranks[0]["capacity_tokens"] == report["capacity_tokens"]


@pytest.mark.skipif("USHER_LLAMA_SERVER" not in os.environ, reason="llama.cpp is not installed")
class TestLlamaCpp:
    def test_states_its_slots_and_capacity(self, own):
        report = json.loads(run("--json", own(Llama("--metrics")).address).stdout)
        assert (report["slots"], report["capacity_tokens"]) == (2, 8192)

    def test_in_router_mode_no_scrape_loads_the_model(self, own, tmp_path):
        (tmp_path / "smol.gguf").symlink_to(os.environ["USHER_LLAMA_MODEL"])
        port = free_port()
        flags = ["--models-dir", tmp_path, "--host", "127.0.0.1", "--port", port, "--offline"]
        flags += ["--metrics", "--threads", 1, "--parallel", 3, "--ctx-size", 3072]
        router = own(Process(os.environ["USHER_LLAMA_SERVER"], *flags))
        router.expect("is listening")
        base = f"http://127.0.0.1:{port}"
        assert "needs its model loaded" in run(f"{base}/metrics?model=smol").stderr
        assert json.loads(fetch(f"{base}/models"))["data"][0]["status"]["value"] == "unloaded"

        fetch(f"{base}/props?model=smol")
        report = json.loads(run("--json", f"{base}/metrics?model=smol").stdout)
        assert (report["slots"], report["capacity_tokens"]) == (3, 3072)


def test_https_is_verified_on_request(fake, certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate("pod"))
    url = f"https://{fake(tls=tls).address}"
    assert probe(url)[0] == "vllm"
    strict = run(url, "--model-server-metrics-https-insecure-skip-verify=false")
    assert strict.returncode == 1 and "certificate" in strict.stderr


def test_says_why_it_cannot_read(fake, tmp_path):
    (tmp_path / "empty").touch()
    for source, cause in [
        (f"127.0.0.1:{free_port()}", "refused"),
        (fake(lambda handler: handler.whole(401, "")).address, "--scrape-token-file"),
        (fake(lambda handler: handler.whole(404, "")).address, "--enable-metrics"),
        (fake("<html></html>").address, "no metric of vLLM"),
        (fake("#" * (17 << 20)).address, "larger than 16 MiB"),
        (tmp_path / "absent", "No such file"),
        (tmp_path / "empty", "empty"),
        ("/dev/zero", "larger than"),
    ]:
        result = run(source)
        assert (result.returncode, result.stdout) == (1, "")
        assert cause in result.stderr
