"""`usher status`, against a running picker."""

import json
import os
import re
import subprocess
from pathlib import Path

from processes import Picker, usher_binary, wait_for


def ask(picker, *flags, token="", scheme="http"):
    """Its exit status, and all that it printed."""
    address = getattr(picker, "metrics_address", None) or picker.address
    command = [usher_binary(), "status", f"{scheme}://{address}", *flags]
    environment = {**os.environ, "USHER_TOKEN": token}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=30)
    return result.returncode, result.stdout + result.stderr


def test_the_exit_status_tells_well_from_unwell_and_from_unknown(own, fake):
    sound, dying = fake(), fake()
    picker = own(Picker(f"--endpoints={sound.address},{dying.address}"))
    detail = "2 of 2 endpoints can serve. In the last minute, 0 requests came and 0 failed."
    assert ask(picker) == (0, f"default: The pool is well.\n{detail}\n")

    dying.die()
    wait_for(lambda: "unreachable" in ask(picker)[1], "the outage")
    code, text = ask(picker)
    assert code == 1 and re.search(rf"warning +{dying.address} is unreachable.*\n +Since 2", text)
    code, text = ask(picker, "--json")
    assert (code, json.loads(text)["problems"][0]["endpoints"]) == (1, [dying.address])

    code, text = ask(sound)
    assert code == 2 and "is that usher's --metrics-port?" in text
    picker.stop()
    code, text = ask(picker)
    assert code == 2 and "cannot ask usher at" in text and "refused" in text


def test_it_checks_the_ports_certificate_and_shows_its_own(own, fake, certificate):
    (served, _), (client, key) = certificate("served"), certificate("client")
    flags = ["--metrics-cert-dir", Path(served).parent, "--metrics-client-ca-file", client]
    picker = own(Picker(f"--endpoints={fake().address}", *flags))
    identity = ["--cert-file", client, "--key-file", key]
    for flags, expected in [
        (identity, 2),
        (["--ca-file", served], 2),
        ([*identity, "--ca-file", served], 0),
        ([*identity, "--insecure-skip-verify"], 0),
    ]:
        assert ask(picker, *flags, scheme="https")[0] == expected, flags
