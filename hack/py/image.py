"""Writes an OCI archive that holds one binary, its shared libraries and this machine's CA roots."""

import gzip
import hashlib
import io
import json
import platform
import re
import ssl
import subprocess
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

BINARY = "/usr/local/bin/usher"
# The first two are where charts for the Go picker look. Called as sleep, usher sleeps.
LINKS = ["/app/epp", "/epp", "/bin/sleep"]
ROOTS = "/etc/ssl/certs/ca-certificates.crt"
USER = "65532:65532"
OCI = "application/vnd.oci.image"


def tar(files: Mapping[str, bytes], links: Mapping[str, str]) -> bytes:
    """Everything is root's and dated 1970, so the same input gives the same bytes."""
    paths = [PurePosixPath(name.lstrip("/")) for name in [*files, *links]]
    folders = {folder for path in paths for folder in path.parents[:-1]}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in sorted([*folders, *paths]):
            entry, content = tarfile.TarInfo(str(path)), files.get(f"/{path}", b"")
            entry.size = len(content)
            entry.mode = 0o755 if path in folders or content.startswith(b"\x7fELF") else 0o644
            if path in folders:
                entry.type = tarfile.DIRTYPE
            elif f"/{path}" in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, links[f"/{path}"]
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def root_files(binary: Path) -> dict[str, bytes]:
    roots = Path(ROOTS if Path(ROOTS).exists() else ssl.get_default_verify_paths().cafile or ROOTS)
    if not roots.exists():
        sys.exit("error: no CA roots; on Debian or Ubuntu: apt-get install ca-certificates")
    linked = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
    return {
        BINARY: binary.read_bytes(),
        ROOTS: roots.read_bytes(),
        "/etc/passwd": f"nonroot:x:{USER}::/:\n".encode(),
        "/etc/group": b"nonroot:x:65532:\n",
        "/etc/nsswitch.conf": b"hosts: files dns\n",
        "/usr/share/doc/usher/LICENSE": (Path(__file__).parents[2] / "LICENSE").read_bytes(),
        **{path: Path(path).read_bytes() for path in re.findall(r"(/\S+) \(0x", linked)},
    }


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def archive_of(binary: Path, version: str) -> bytes:
    files = {"/oci-layout": b'{"imageLayoutVersion":"1.0.0"}'}

    def store(kind: str, content: bytes) -> dict[str, Any]:
        files[f"/blobs/{digest(content).replace(':', '/')}"] = content
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(content), "size": len(content)}

    layer = tar(root_files(binary), dict.fromkeys(LINKS, BINARY))
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "rootfs": {"type": "layers", "diff_ids": [digest(layer)]},
        "config": {
            "User": USER,
            "Entrypoint": [BINARY],
            "Env": ["PATH=/usr/local/bin:/bin"],
            "ExposedPorts": {f"{port}/tcp": {} for port in (9002, 9003, 9090)},
        },
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": store("config.v1+json", json.dumps(config).encode()),
        "layers": [store("layer.v1.tar+gzip", gzip.compress(layer, 6, mtime=0))],
    }
    entry = store("manifest.v1+json", json.dumps(manifest).encode())
    entry["annotations"] = {"org.opencontainers.image.ref.name": version}
    files["/index.json"] = json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode()
    return tar(files, {})


def main(binary: Path, output: Path) -> None:
    version = subprocess.check_output([binary, "--version"], text=True).split()[-1]
    output.parent.mkdir(parents=True, exist_ok=True)
    size = output.write_bytes(archive_of(binary, version))
    print(f"Wrote {output} ({size / 1e6:.1f} MB). To push it:")
    print(f"  skopeo copy oci-archive:{output} docker://REGISTRY/usher:{version}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
