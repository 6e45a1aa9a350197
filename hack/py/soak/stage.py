"""Pods, a picker and Envoy, arranged so that any but Envoy can be replaced while requests flow."""

import time
from contextlib import ExitStack
from dataclasses import replace

from contenders import Compatible, Program, config_for
from envoy_proxy import Envoy, EnvoyConfig
from processes import Mock, free_port

PODS = 4
# Envoy's health checks, two seconds apart, need this long to see a picker come.
HEALTH_CHECK_SECONDS = 2.5


class Stage(ExitStack):
    def __init__(self, program: Program, lists_servers: bool) -> None:
        super().__init__()
        flags = ("--health-checking=true", "--drain-timeout=5s")
        self.program = replace(program, flags=(*program.flags, *flags))
        self.lists_servers = lists_servers

    def __enter__(self) -> "Stage":
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def start(self) -> None:
        self.pods = [self.enter_context(Mock()) for _ in range(PODS)]
        servers = [pod.address for pod in self.pods]
        self.config = self.enter_context(config_for(servers))
        self.picker = self.enter_context(Compatible(self.program, self.config))
        self.spare_port = free_port()
        gateway = EnvoyConfig(self.picker.port, fallbacks=servers if self.lists_servers else None)
        gateway.add_picker(self.spare_port)
        self.envoy = self.enter_context(Envoy(gateway))
        time.sleep(HEALTH_CHECK_SECONDS)

    @property
    def victim_port(self) -> int:
        return int(self.pods[0].address.rpartition(":")[2])

    def choose_next_victim(self) -> None:
        """The last one may still be set aside, which would hide its next fault."""
        self.pods.append(self.pods.pop(0))

    def kill_pod(self) -> None:
        self.pods[0].popen.kill()
        self.pods[0].popen.wait()

    def restart_pod(self) -> None:
        self.pods[0] = self.enter_context(Mock(f"--port={self.victim_port}"))

    def roll_picker(self) -> None:
        """As a Deployment does: the old one gets SIGTERM once the new one is ready."""
        old = self.picker
        self.picker = self.enter_context(Compatible(self.program, self.config, self.spare_port))
        self.spare_port = old.port
        time.sleep(HEALTH_CHECK_SECONDS)
        old.popen.terminate()
