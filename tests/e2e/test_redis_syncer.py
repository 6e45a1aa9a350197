"""A config's `redis-syncer`, with a real Valkey."""

from fakes import hold
from gateway import chat
from processes import ANY_PORTS, Picker
from test_config import config, run, swap_in
from test_replicas import CONNECTED, KEY, PEER_REQUESTS


def syncing(store, **parameters):
    return config(
        ("redis-syncer", {"address": f"127.0.0.1:{store.port}", **parameters}),
        dataLayer={"crossReplica": {"syncerPluginRef": "redis-syncer", "syncInterval": "200ms"}},
    )


def test_replicas_share_their_load_through_its_server(fake, gateway, valkey, tmp_path):
    store, servers = valkey("--requirepass", "secret"), [fake(answer=hold), fake(answer=hold)]
    (tmp_path / "password").write_text("secret\r\n")
    by_file = syncing(store, db=2, passwordFile=str(tmp_path / "password"))
    by_variable = syncing(store, db=2, passwordEnv="EPP_REDIS_PASSWORD", stateTTL="2s")
    first = gateway(servers, "--config-text", by_file)
    second = gateway(servers, "--config-text", by_variable, env={"EPP_REDIS_PASSWORD": "secret"})
    for usher in first, second:
        usher.await_metric(CONNECTED, 1)

    taken = first.open(chat()).headers["x-server"]
    second.await_metric(PEER_REQUESTS, 1)
    assert second.open(chat()).headers["x-server"] != taken
    assert store.call("AUTH secret\r\nSELECT 2\r\nEXISTS", KEY).endswith(":1")


def test_a_password_that_is_not_there_stops_the_start(valkey, tmp_path):
    store = valkey()
    for source, cause in [
        ({"passwordEnv": "NO_SUCH_VARIABLE"}, "which is not set"),
        ({"passwordFile": str(tmp_path / "absent")}, "cannot read"),
    ]:
        result = run(
            "--endpoints=127.0.0.1:1", *ANY_PORTS, "--config-text", syncing(store, **source)
        )
        assert result.returncode != 0
        assert "redis-syncer" in result.stderr
        assert cause in result.stderr


def test_a_change_needs_a_restart_unless_the_flags_decide(own, fake, gateway, valkey, tmp_path):
    named, flagged, server = valkey(), valkey(), fake()
    path = swap_in(tmp_path, syncing(named))
    by_flag = gateway([server], "--config-file", path, f"--shared-state={flagged.url}")
    shadow = own(Picker(f"--endpoints={server.address}", "--config-file", path, "--shadow"))
    by_flag.picker.expect("redis-syncer has no effect: --shared-state")
    shadow.expect("redis-syncer has no effect: a --shadow")
    by_flag.await_metric(CONNECTED, 1)
    assert "connected_clients:1\r" in named.call("INFO clients")

    by_config = gateway([server], "--config-file", path)
    swap_in(tmp_path, config())
    by_config.picker.expect("redis-syncer cannot be added, changed or removed without a restart")
    by_flag.await_metric("usher_config_reloads_total", 1, result="success")
    by_config.await_metric(CONNECTED, 1)
