"""A real Envoy on the shipped config, moved to free ports."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from processes import Process, free_port, is_listening

SHIPPED = Path(__file__).parents[2] / "manifests/envoy.yaml"
DESTINATION = "x-gateway-destination-endpoint"


class EnvoyConfig:
    """The shipped config, with its parts at hand for editing."""

    def __init__(self, picker_port: int, tls: bool = True) -> None:
        self.whole: dict[str, Any] = yaml.safe_load(SHIPPED.read_text())
        self.listener = self.whole["static_resources"]["listeners"][0]
        self.manager = self.listener["filter_chains"][0]["filters"][0]["typed_config"]
        self.ext_proc = self.manager["http_filters"][0]["typed_config"]
        self.servers, self.picker = self.whole["static_resources"]["clusters"]

        self.port = free_port()
        self.listener["address"]["socket_address"]["port_value"] = self.port
        endpoint = self.picker["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]
        endpoint["address"]["socket_address"]["port_value"] = picker_port
        if not tls:
            del self.picker["transport_socket"]

    def bypass_picker(self) -> None:
        """Clients then name their own destination."""
        del self.manager["http_filters"][0], self.manager["early_header_mutation_extensions"]
        del self.picker["health_checks"]


class Envoy(Process):
    def __init__(self, config: EnvoyConfig, workers: int = 1) -> None:
        self.port = config.port
        self.address = f"127.0.0.1:{self.port}"
        super().__init__(
            os.environ["USHER_ENVOY"],
            *("--config-yaml", json.dumps(config.whole), "--concurrency", workers),
            *("--disable-hot-restart", "--log-level", "warn"),
        )
        self.until(lambda: is_listening(self.port), "Envoy's listener")
