"""A real Envoy on the shipped config, moved to free ports."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from processes import Process, free_port, is_listening

SHIPPED = Path(__file__).parents[2] / "manifests/envoy.yaml"
FALLBACK = SHIPPED.with_name("envoy-fallback.yaml")
DESTINATION = "x-gateway-destination-endpoint"


def lb_endpoint(address: str) -> dict[str, Any]:
    host, _, port = address.rpartition(":")
    return {"endpoint": {"address": {"socket_address": {"address": host, "port_value": int(port)}}}}


class EnvoyConfig:
    """The shipped config, with its parts at hand for editing."""

    def __init__(
        self, picker_port: int, tls: bool = True, fallbacks: list[str] | None = None
    ) -> None:
        """With `fallbacks`, it is the config that retries, and lists those servers."""
        self.whole: dict[str, Any] = yaml.safe_load(
            (FALLBACK if fallbacks else SHIPPED).read_text()
        )
        self.listener = self.whole["static_resources"]["listeners"][0]
        self.manager = self.listener["filter_chains"][0]["filters"][0]["typed_config"]
        self.ext_proc = self.manager["http_filters"][0]["typed_config"]
        self.servers, self.picker = self.whole["static_resources"]["clusters"]

        self.port = free_port()
        self.listener["address"]["socket_address"]["port_value"] = self.port
        self.pickers = self.picker["load_assignment"]["endpoints"][0]["lb_endpoints"]
        self.pickers.clear()
        self.add_picker(picker_port)
        if fallbacks:
            listed = [lb_endpoint(server) for server in fallbacks]
            self.servers["load_assignment"]["endpoints"][0]["lb_endpoints"] = listed
        if not tls:
            del self.picker["transport_socket"]

    def add_picker(self, port: int) -> None:
        self.pickers.append(lb_endpoint(f"127.0.0.1:{port}"))

    def bypass_picker(self) -> None:
        """Clients then name their own destination."""
        del self.manager["http_filters"][0], self.manager["early_header_mutation_extensions"]
        self.trust_picker()

    def trust_picker(self) -> None:
        """Drops the health checks, which not every picker answers on its ext_proc port."""
        del self.picker["health_checks"]


class ShadowConfig:
    """The shipped config for a picker and its shadow, on these ports."""

    def __init__(self, picker_port: int, shadow_port: int) -> None:
        self.port = free_port()
        text = SHIPPED.with_name("envoy-shadow.yaml").read_text()
        for shipped, port in [(8800, self.port), (9002, picker_port), (9012, shadow_port)]:
            text = text.replace(f"port_value: {shipped} ", f"port_value: {port} ")
        self.whole: dict[str, Any] = yaml.safe_load(text)


class Envoy(Process):
    def __init__(self, config: EnvoyConfig | ShadowConfig, workers: int = 1) -> None:
        self.port = config.port
        self.address = f"127.0.0.1:{self.port}"
        super().__init__(
            os.environ["USHER_ENVOY"],
            *("--config-yaml", json.dumps(config.whole), "--concurrency", workers),
            *("--disable-hot-restart", "--log-level", "warn", "--file-flush-interval-msec", 100),
        )
        self.until(lambda: is_listening(self.port), "Envoy's listener")
