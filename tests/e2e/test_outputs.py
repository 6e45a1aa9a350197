"""The log and the decision log, when their reader stops, their disk fills or they are rotated."""

import json
import os
import pty
import re
import resource
import signal
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import Request

import pytest

from fakes import hold
from gateway import CHAT, chat, metric
from processes import ANY_PORTS, Up, direct, free_port, is_listening, usher_binary, wait_for


@contextmanager
def running(*command, **streams):
    with subprocess.Popen(map(str, command), start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def post(address):
    return direct.open(Request(f"http://{address}{CHAT}", chat()), timeout=30)


def request_ids(path):
    return [json.loads(line)["request_id"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("reads_at_last", [False, True])
def test_a_log_that_nobody_reads_stops_nothing(fake, tmp_path, reads_at_last):
    server, port, listing = fake(), free_port(), tmp_path / "endpoints.yaml"
    listing.write_text(f"endpoints: [{{name: a, address: 127.0.0.1, port: {server.port}}}]")
    discovery = {"type": "file-discovery", "parameters": {"path": str(listing)}}
    config = {"plugins": [discovery], "dataLayer": {"discovery": {"pluginRef": "file-discovery"}}}
    config |= {"apiVersion": "llm-d.ai/v1alpha1", "kind": "EndpointPickerConfig"}
    flags = [f"--config-text={json.dumps(config)}", *ANY_PORTS, f"--metrics-port={port}"]
    # Each stray word is a line of the log, and together they are more than it holds.
    strays = ["\x01" * 1000] * 400

    with running(usher_binary(), *flags, *strays, stderr=subprocess.PIPE) as usher:
        wait_for(lambda: is_listening(port), "the metrics port")
        assert metric(f"127.0.0.1:{port}", "usher_log_lines_dropped_total") > 0
        scrapes = server.scrapes
        wait_for(lambda: server.scrapes > scrapes + 1, "more scrapes")
        usher.terminate()
        if reads_at_last:
            assert usher.stderr.read().endswith(b"\n")
        assert usher.wait(30) == 0


def test_a_full_disk_leaves_only_whole_lines(fake, gateway, tmp_path):
    path, start = tmp_path / "decisions.jsonl", json.dumps({"request_id": "old", "x": "x" * 50_000})
    path.write_text(start)
    # Past a limit on its files' size, a process that ignores SIGXFSZ sees what a full disk shows.
    command = ["sh", "-c", 'trap "" XFSZ; exec "$0" "$@"', usher_binary()]
    usher = gateway([fake()], f"--decision-log={path}", command=command)

    def send_with_room(room, request_id):
        limits = (path.stat().st_size + room, resource.RLIM_INFINITY)
        resource.prlimit(usher.picker.popen.pid, resource.RLIMIT_FSIZE, limits)
        assert usher.send(chat(), headers={"x-request-id": request_id}).status == 200

    send_with_room(100, "lost")
    usher.await_metric("usher_decision_log_dropped_total", 1)
    assert path.read_text() == start + "\n"
    send_with_room(10_000, "kept")
    usher.picker.stop()
    assert request_ids(path) == ["old", "kept"]


def test_sighup_reopens_the_decision_log_or_keeps_the_old_one(fake, gateway, tmp_path):
    path, rotated = tmp_path / "decisions.jsonl", tmp_path / "decisions.jsonl.1"
    usher = gateway([fake()], f"--decision-log={path}")
    path.rename(rotated)
    path.mkdir()
    usher.picker.popen.send_signal(signal.SIGHUP)
    usher.picker.expect("cannot reopen --decision-log")
    usher.send(chat(), headers={"x-request-id": "before"})
    wait_for(rotated.read_text, "a line")

    path.rmdir()
    usher.picker.popen.send_signal(signal.SIGHUP)
    wait_for(path.exists, "a new file")
    usher.send(chat(), headers={"x-request-id": "after"})
    usher.picker.stop()
    assert (request_ids(rotated), request_ids(path)) == (["before"], ["after"])


def test_up_rotates_on_sighup_and_serves_on(own, fake, tmp_path):
    path = tmp_path / "decisions.jsonl"
    up = own(Up(fake().address, f"--decision-log={path}"))
    path.unlink()
    up.popen.send_signal(signal.SIGHUP)
    wait_for(path.exists, "a new file")
    assert post(up.address).status == 200
    wait_for(path.read_text, "a line")


def test_up_drains_when_its_terminal_closes(fake):
    server, (terminal, device) = fake(answer=hold), pty.openpty()
    command = [usher_binary(), "up", server.address]
    with running(*command, stdout=device, stderr=subprocess.PIPE) as up:
        os.close(device)
        greeting = b""
        while b"Ctrl-C" not in greeting:
            greeting += os.read(terminal, 4096)
        reply = post(re.search(r"http://(\S+)/v1", greeting.decode())[1])

        os.close(terminal)
        os.killpg(up.pid, signal.SIGHUP)
        assert any(b"draining" in line for line in up.stderr)
        os.killpg(up.pid, signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            up.wait(0.5)
        server.release.set()
        assert reply.read().endswith(b"[DONE]\n\n")
        assert up.wait(20) == 0
