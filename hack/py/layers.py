"""Checks that each module imports only those below it, and that the core does no I/O."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. `testing` and `internals` serve tests and benchmarks, and may use anything.
LAYERS = [
    "support",
    "core",
    "telemetry",
    "router",
    "sources",
    "extproc",
    "config",
    "admin",
    "app",
    "cmd",
    "testing",
    "internals",
]
CORE_LAYERS = [
    "signal",
    "latency",
    "payload",
    "pool",
    "index",
    "sessions",
    "flow_control",
    "health",
    "scheduler",
    "plugins",
]
# The rest of `support` does I/O.
SUPPORT_FOR_CORE = ["yaml"]
IMPURE = re.compile(
    r"\btokio\w*|\bSystemTime\b|\bInstant::now\b|\.elapsed\(|\bRandomState\b"
    r"|\bRng::(?:new|default)\b|\bfastrand::(?:[a-z]|\{[^}]*\b[a-z])\w*"
)
COMMENT_OR_STRING = re.compile(r"""//[^\n]*|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'\\?"'""", re.S)
PATH_START = re.compile(r"(?<![\w:])(?:crate|super)::")
PATH_TOKEN = re.compile(r"\s*(?:as\s+\w+|(\w+|\S))")


def paths_at(code: str, start: int) -> Iterator[list[str]]:
    """Expands the path or `use` tree that begins at `start`."""
    path: list[str] = []
    prefixes: list[list[str]] = []
    wants_name = True
    for match in PATH_TOKEN.finditer(code, start):
        token = match[1]
        if token == ":":
            wants_name = True
        elif token == "{" and wants_name:
            prefixes.append(path)
        elif token in (",", "}") and prefixes:
            yield path
            path, wants_name = (prefixes[-1], True) if token == "," else (prefixes.pop(), False)
        elif token and wants_name:
            path, wants_name = [*path, token], False
        elif token:
            break
    yield path


def imports_of(module: list[str], code: str) -> Iterator[list[str]]:
    for start in PATH_START.finditer(code):
        for path in paths_at(code, start.start()):
            ups = path.count("super")
            yield module[: len(module) - ups] + path[ups:] if ups else path[1:]


def is_above(name: str, other: str, order: list[str]) -> bool:
    return name in order and other in order and order.index(name) > order.index(other)


def problems_in(module: list[str], text: str) -> Iterator[str]:
    code = COMMENT_OR_STRING.sub("", text.split("#[cfg(test)]\nmod tests {")[0])
    layer, part = [*module, ""][:2]
    if layer not in LAYERS or (layer == "core" and part and part not in CORE_LAYERS):
        yield "has no place among the layers in hack/py/layers.py"
    for path in imports_of(module, code):
        used, used_part = [*path, "", ""][:2]
        is_in_core = layer == used == "core"
        if is_above(used, layer, LAYERS) or (is_in_core and is_above(used_part, part, CORE_LAYERS)):
            yield f"imports {'::'.join(path)}, which is above it"
        elif layer == "core" and used == "support" and used_part not in ["", *SUPPORT_FOR_CORE]:
            yield f"imports {'::'.join(path)}, which does I/O"
    if layer == "core":
        for found in IMPURE.finditer(code):
            yield f"uses {found[0]}, but the core has no tokio, clock or global random source"


def problems(source: Path) -> list[str]:
    found: dict[str, None] = {}
    for file in sorted(source.rglob("*.rs")):
        module = list(file.relative_to(source).with_suffix("").parts)
        if module not in (["lib"], ["main"]) and not {"tests", "test_support"} & set(module):
            found |= {
                f"{file}: {problem}": None for problem in problems_in(module, file.read_text())
            }
    return list(found)


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path("src"))) or None)
