"""The image that `hack/image` makes, unpacked by umoci and run in a chroot."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gateway import await_health
from processes import usher_binary

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("umoci"),
    reason="running the image needs root, and umoci (apt-get install umoci)",
)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The unpacked root, the command that enters it as the image's user, and the entrypoint."""
    folder = tmp_path_factory.mktemp("image")
    (folder / "layout").mkdir()
    for command in (
        ["strip", "-o", "usher", usher_binary()],
        [Path(__file__).parents[2] / "hack/image", "image.tar"],
        ["tar", "xf", "image.tar", "-C", "layout"],
        ["sh", "-c", "umoci unpack --image layout:$(umoci ls --layout layout) bundle"],
    ):
        environment = {**os.environ, "USHER_BINARY": str(folder / "usher")}
        subprocess.run(command, cwd=folder, env=environment, check=True, timeout=300)
    process = json.loads((folder / "bundle/config.json").read_text())["process"]
    user, root = process["user"], folder / "bundle/rootfs"
    assert user["uid"] != 0
    return root, ["chroot", f"--userspec={user['uid']}:{user['gid']}", root], process["args"]


def test_it_answers_at_each_name_and_can_sleep(image):
    root, enter, _ = image
    for path in ("/app/epp", "/epp"):
        assert subprocess.check_output([*enter, path, "--version"]).startswith(b"usher ")
    assert subprocess.run([*enter, "/bin/sleep", "0.01"]).returncode == 0
    with pytest.raises(subprocess.TimeoutExpired):
        subprocess.run([*enter, "/bin/sleep", "30"], timeout=0.5)
    assert "BEGIN CERTIFICATE" in (root / "etc/ssl/certs/ca-certificates.crt").read_text()


def test_it_serves_as_a_pod_would_and_writes_no_file(image, space, gateway, fake):
    root, enter, entrypoint = image
    server = fake()
    space.pod("a", "127.0.0.1")
    arguments = space.install_chart(
        pool={"matchLabels": {"app": "llm"}, "targetPorts": [server.port]}
    )
    mount = root / "var/run/secrets/kubernetes.io/serviceaccount"
    mount.mkdir(parents=True)
    (mount / "token").write_text(space.token("llm-usher"))
    (mount / "namespace").write_text(space.name)
    (mount / "ca.crt").write_text(space.cluster.ca_file.read_text())
    files = set(root.rglob("*"))

    port = str(space.cluster.port)
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": port}
    usher = gateway(None, *arguments, env=environment, command=[*enter, *entrypoint])
    await_health(usher.picker)
    assert usher.destinations() == {server.address}
    assert set(root.rglob("*")) == files


def test_it_resolves_names(image, gateway, fake):
    root, enter, entrypoint = image
    (root / "etc/hosts").write_text("127.0.0.1 model-server\n")
    server = fake()
    usher = gateway([f"model-server:{server.port}"], command=[*enter, *entrypoint])
    assert usher.destinations() == {server.address}
