"""Leader election, on a real API server."""

import signal
import time

import pytest

from cluster import manifest
from gateway import await_health, health
from grpc_connection import Connection
from processes import Picker

QUICK = {"ha-lease-duration": "600s", "ha-renew-deadline": "1s", "ha-retry-period": "200ms"}
LEASE = manifest("coordination.k8s.io/v1", "Lease", "mine")


@pytest.fixture
def replica(space, own):
    space.pool(1)
    flags = {"ha-lease-name": "mine", **QUICK}
    arguments = space.install_chart(replicas=2, flags=flags, metrics={"auth": False})
    return lambda pod: own(Picker(*arguments, env=space.environment("llm-usher", pod)))


def test_a_restarted_container_takes_its_own_lease_at_once_and_no_other_pod_does(space, replica):
    first = replica("a")
    await_health(first)
    held = space.get(LEASE)["spec"]
    assert held["leaseDurationSeconds"] == 600
    others = [replica("a-2"), replica("b")]
    first.popen.kill()
    await_health(replica("a"))
    assert space.get(LEASE)["spec"]["holderIdentity"] != held["holderIdentity"]
    assert [health(other) for other in others] == ["NOT_SERVING"] * 2


def test_goaway_follows_the_loss_of_the_lease_to_another_but_not_an_outage(space, own, replica):
    """Envoy AI Gateway keeps its connection, and never checks the picker's health."""
    leader = replica("a")
    await_health(leader)
    connection = own(Connection(leader.port, "llm-usher.default.svc"))
    assert connection.is_served()
    space.cluster.server.popen.send_signal(signal.SIGSTOP)
    try:
        await_health(leader, "NOT_SERVING")
        time.sleep(3)  # A GOAWAY would have come after 2 s.
        assert connection.is_served()
    finally:
        space.cluster.server.popen.send_signal(signal.SIGCONT)
    await_health(leader)

    space.apply({**LEASE, "spec": {"holderIdentity": "b_1"}})
    assert connection.await_goaway() == 0
    returning = own(Connection(leader.port, "llm-usher.default.svc"))
    assert (returning.is_served(), returning.await_goaway()) == (True, 0)


@pytest.mark.parametrize("flag", ["--ha-lease-duration=10s", "--ha-renew-deadline=2s"])
def test_times_that_could_give_two_leaders_or_none_are_refused(flag):
    with pytest.raises(ChildProcessError, match=f"{flag.split('=')[0]} .* must be longer"):
        Picker("--pool-name=p", "--ha-enable-leader-election", flag)
