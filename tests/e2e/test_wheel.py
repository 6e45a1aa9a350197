"""What an installed wheel relies on. Building one would take a second compile."""

import os
import shutil
from pathlib import Path

from processes import Mock, Up, fetch, usher_binary

ROOT = Path(__file__).parents[2]


def test_up_finds_the_envoy_of_its_own_environment_when_path_has_none(tmp_path, monkeypatch):
    # As pipx does, only usher is linked into a folder on PATH.
    environment, on_path = tmp_path / "environment", tmp_path / "bin"
    environment.mkdir()
    on_path.mkdir()
    installed = Path(shutil.copy(usher_binary(), environment / "usher"))
    (environment / "envoy").symlink_to(os.environ["USHER_ENVOY"])
    (on_path / "usher").symlink_to(installed)
    monkeypatch.setenv("USHER_BINARY", str(on_path / "usher"))
    monkeypatch.setenv("PATH", str(on_path))
    monkeypatch.delenv("USHER_ENVOY")
    with Mock() as mock, Up(mock.address, "--port=0", "--metrics-port=0") as up:
        assert '"mock"' in fetch(f"http://{up.address}/v1/models")
    installed.unlink()


def test_the_wheel_brings_the_envoy_that_the_tests_run():
    pinned = (ROOT / "hack/requirements/envoy.txt").read_text().splitlines()[-1]
    assert f'envoy = ["{pinned}"]' in (ROOT / "pyproject.toml").read_text()
