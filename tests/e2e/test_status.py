"""The status page, in headless Chromium."""

import json
import threading

import pytest
from selenium.webdriver import Keys

from browser import chromium
from cluster import RBAC, manifest
from fakes import TOKEN, hold, vllm
from gateway import await_health, chat, status
from processes import Mock, Picker, fetch, free_port, wait_for
from test_caches import crowded, turn  # noqa: F401
from test_config import STOCK, config, swap_in
from test_disaggregation import ALWAYS, HANDLER, ROLES, WITH_MEDIA, deploy  # noqa: F401
from test_flow_control import TENANT, enqueue, gated, occupy
from test_shadow import await_count, watch  # noqa: F401
from test_status_command import ask

MARKUP = '<img src=x onerror="document.title=1">'
ID = "x-request-id"
POD = "ms-inference-scheduling-llm-d-modelservice-decode-7d9f8b6c5d-"
MODEL = "RedHatAI/Llama-4-Maverick-17B-128E-Instruct-quantized.w4a16"
PICKS = "#picks > table > tbody > tr"
ENDPOINTS = "#endpoint-table tbody tr"


@pytest.fixture(scope="module")
def page():
    with chromium() as opened:
        yield opened


def test_a_pick_is_found_by_its_id_and_opens_to_its_costs(own, fake, gateway, page):
    servers = [own(Mock()), own(Mock()), fake(vllm(waiting=30)), f"127.0.0.1:{free_port()}"]
    usher = gateway(servers)
    body = chat("private words " * 500, model=MARKUP, stream=True, max_tokens=2)
    body = body[:-1] + b', "stream_options": {"include_usage": true}}'
    usher.await_metric("usher_endpoint_ejected", 1)
    for name in ["cold", f"warm {MARKUP}"]:
        usher.send(body, headers={ID: name, TENANT: MARKUP})
    usher.send(chat(model=MARKUP, stream=True, max_tokens=2))
    for number in range(30):
        usher.send(chat(model=f"m{number % 15}", max_tokens=1), headers={ID: f"cold-{number}"})

    page.open(usher.picker, "/")
    page.shows("#findings li", f"{servers[3]} is unreachable: it takes no connections. since")
    assert (
        "unreachable" in page.texts(ENDPOINTS)[0] and servers[2].address in page.texts(ENDPOINTS)[1]
    )
    page.shows("#models figure", f"{MARKUP} 2 of 3 requests reported their tokens")
    page.shows(".bars li", "up to 2k 2")
    page.find("#models button").click()
    assert len(page.texts("#models figure")) == 16
    page.shows("#queues", "Saturation is")
    page.shows("#config", "usher-cost-scorer")

    page.search("#request-filter", "cold")
    page.until(lambda: page.texts(f"{PICKS} td")[0] == "cold", "the exact id first")
    page.find("#pick-buttons button").click()
    page.until(lambda: len(page.texts(PICKS)) == 31, "older requests")
    page.search("#request-filter", "warm")
    page.until(lambda: len(page.texts(PICKS)) == 1, "one request")
    page.find(".opener").click()
    page.shows(".details thead", "Backlog W")
    page.shows(".details", f"Tenant {MARKUP}")
    page.shows(".details", "holds more of the prompt")
    assert len(page.texts(".details tbody tr")) == 3
    assert not page.texts("img") and page.driver.title == "⚠ usher: default"
    for chart in ["Routed or refused", "Median", "Reported", "Predicted"]:
        page.shows(".legend li", chart)
    assert page.driver.get_log("browser") == []

    data = status(usher.picker, "?request_id=warm")
    (pick,) = data["picks"]
    home = next(e for e in data["endpoints"] if e["name"] == pick["endpoint"])
    assert pick["matched_tokens"] == 1751 and home["engine"] == "vllm"
    assert home["predicted_hit_rate"] > 0.2 and home["prefill_tokens_per_second"] > 1000
    assert "private" not in fetch(f"http://{usher.picker.metrics_address}/status.json")


def test_real_names_are_whole_at_any_width_and_a_keyboard_is_enough(fake, gateway, page, tmp_path):
    adapters = [{"id": f"support-tickets-lora-v{n}", "parent": MODEL} for n in range(4)]
    servers = [fake(models=[MODEL, *adapters]), fake(models=[MODEL]), fake(models=["coder"])]
    pods = [
        {"name": f"{POD}x2x4{n}", "address": "127.0.0.1", "port": server.port}
        for n, server in enumerate(servers)
    ]
    (listed := tmp_path / "endpoints.json").write_text(json.dumps({"endpoints": pods}))
    discovery = {"discovery": {"pluginRef": "file-discovery"}}
    text = config(("file-discovery", {"path": str(listed)}), dataLayer=discovery)
    usher = gateway(None, "--config-text", text)
    wait_for(lambda: all(e["models"] for e in status(usher.picker)["endpoints"]), "the lists")
    servers[2].die()
    usher.await_metric("usher_model_endpoints", 1, target_model_name="coder", state="out")
    rewrite = {"x-gateway-model-name-rewrite": adapters[0]["id"], TENANT: "billing"}
    assert usher.send(chat(model="support"), headers=rewrite).status == 200
    assert usher.send(chat(model="coder")).status == 503

    page.open(usher.picker)
    assert page.texts("#headline") == ["Part of the pool is failing."]
    page.shows("#findings li", "No endpoint can serve the model coder.")
    page.shows("#event-list", f"Now unreachable (it takes no connections): {POD}x2x42")
    page.shows(ENDPOINTS, f"healthy {MODEL} support-tickets-lora-v0")
    page.tab_to("#findings button")
    page.press(Keys.ENTER)
    assert [row.split()[0] for row in page.texts(ENDPOINTS)] == [f"{POD}x2x42"]
    page.press(Keys.BACKSPACE * 5)
    page.tab_to("#traffic-view input")
    for row in [
        "coder 0 of 1 1 1 (100%)",
        f"support-tickets-lora-v0 {MODEL} 1 of 1 0 1 0",
        "billing 1 0",
        "(none) 0 2 1 (50%)",
        "support support-tickets-lora-v0 (a header) 1 0",
    ]:
        page.shows("#traffic-table tr", row)
        page.press(Keys.ARROW_RIGHT)
    page.shows(PICKS, "refused 503: no_endpoints")
    page.tab_to("tr:last-child .opener")
    page.press(Keys.ENTER)
    page.shows(".details", "Its model was rewritten to support-tickets-lora-v0")
    page.shows(".legend", "No endpoint")
    page.until(lambda: page.find("#cursor").get_attribute("min") != "0", "two samples")
    page.find("#cursor").send_keys(Keys.HOME)
    earliest = page.texts("#cursor-time")
    page.await_refresh()
    assert ":" in earliest[0] and page.texts("#cursor-time") == earliest

    page.run("scrollTo(0, 0)")
    for width, scheme in [(1320, "light"), (390, "dark")]:
        page.look_as(width, scheme)
        assert page.faults() == []
    usher.picker.stop()
    page.shows("#problem", "does not answer")
    page.look_as(390)
    assert page.faults() == []
    page.run("scrollTo(0, 1e6)")
    assert 0 < page.run("return problem.getBoundingClientRect().top") < 200
    assert page.run("return getComputedStyle(document.querySelector('main')).filter") != "none"


def test_a_refresh_keeps_the_focus_a_selection_the_order_and_a_pause(fake, gateway, page):
    first, second = fake(vllm(waiting=1), hold), fake(vllm(waiting=50))
    usher = gateway([first, second])
    usher.await_metric("llm_d_epp_ready_endpoints", 2)
    running = usher.open(chat(stream=True), headers={ID: "long"})
    page.open(usher.picker)
    page.shows(PICKS, "long running")
    page.find(".opener").click()
    selected = f"{ENDPOINTS}:last-child td:nth-child(4)"
    page.run("getSelection().selectAllChildren(document.querySelector(arguments[0]))", selected)

    first.metrics, second.metrics = vllm(waiting=70), vllm(waiting=2)
    first.release.set()
    running.read()
    for number in range(25):
        usher.send(chat(), headers={ID: f"later-{number}"})
    page.shows(PICKS, "long completed")
    page.shows(f"{ENDPOINTS}:first-child", f"{second.address} vllm healthy – 2")  # noqa: RUF001
    assert len(page.texts(PICKS)) == 2 and page.texts(selected) == ["1"]
    assert page.run("return document.activeElement.ariaExpanded") == "true"
    assert page.run("return getSelection().toString().trim()") == "1"
    page.run("getSelection().empty()")
    page.find("#endpoint-table .buttons button").click()
    page.shows(f"{ENDPOINTS}:first-child", f"{first.address} vllm healthy – 70")  # noqa: RUF001
    page.find("#pick-buttons button:last-child").click()
    page.shows(PICKS, "later-24")

    page.find("#pause").click()
    paused = page.texts(f"#findings, {ENDPOINTS}")
    usher.send(chat(), headers={ID: "unseen"})
    page.find("#pick-buttons button").click()
    page.until(lambda: len(page.texts(PICKS)) == 26, "older requests")
    page.search("#request-filter", "unseen")
    page.shows(PICKS, "unseen")
    page.search("#request-filter", "")
    page.shows(f"{PICKS}:first-child", "later-24")
    assert page.texts(f"#findings, {ENDPOINTS}") == paused
    page.run("const now = Date.now; Date.now = () => now() + 60_000")
    page.shows("#problem", "The page is paused")
    page.find("#pause").click()
    page.shows(PICKS, "unseen")
    assert page.texts("#problem") == [""]


def test_a_request_is_followed_from_the_queue_to_its_end(fake, gateway, page, tmp_path):
    server = fake()
    usher = gateway([server], "--config-file", swap_in(tmp_path, gated(maxRequests=1)))
    occupy(usher, server)
    waits = enqueue(usher, "waits", {ID: "mine"})
    assert usher.send(chat(), headers={ID: "mine"}).status == 429
    page.open(usher.picker, "/status?request_id=mine")
    page.shows("#waiting tbody", "mine queued")
    page.shows("#queues tbody", "0 1 5,000")
    page.shows(PICKS, "refused 429: queue_full")
    page.find(".opener").click()
    swap_in(tmp_path, "plugins: [")
    server.release.set()
    assert waits.getresponse().status == 200
    page.shows(PICKS, "completed attempt 2 of 2")
    assert page.texts("#waiting") == [""]
    page.shows("#findings", "The config file has changed but does not load")
    swap_in(tmp_path, gated())
    page.shows("#event-list li:first-child", "The config was reloaded.")
    assert page.texts("#headline") == ["The pool is well."]


def test_a_held_request_is_found(crowded, page):  # noqa: F811
    usher = crowded()
    crowded.submit(usher.send, turn("d"), headers={ID: "fourth"})
    page.open(usher.picker, "/status?request_id=fourth")
    page.shows("#waiting tbody", "fourth held, for up to")
    page.shows("#findings", "usher holds")
    page.shows("#queues", "The live sessions would fill")


def test_a_retry_a_client_that_left_and_a_server_that_died_are_told_apart(fake, gateway, page):
    def drop(handler):
        handler.close_connection = True

    first, second, third = fake(answer=drop), fake(vllm(waiting=2)), fake(vllm(waiting=9), hold)
    servers = [first.address, second.address, third.address]
    usher = gateway(servers, "--fallback-endpoints=1", fallbacks=servers)
    usher.await_metric("llm_d_epp_ready_endpoints", 3)
    assert usher.send(chat(), headers={ID: "again"}).status == 200

    def stream(name, server):
        server.answer = hold
        for each in [first, second, third]:
            each.metrics = vllm(waiting=0 if each is server else 99)
        scrapes = [(each, each.scrapes + 1) for each in [first, second, third]]
        wait_for(lambda: all(each.scrapes > count for each, count in scrapes), "scrapes")
        client = usher.connect()
        client.request("POST", "/v1/completions", chat(stream=True), {ID: name})
        reply = client.getresponse()
        assert (reply.headers["x-server"], reply.readline()) == (server.address, TOKEN[:-1])
        return client, reply

    [each.close() for each in stream("leaves", second)]
    kept_open = stream("dies", third)
    third.release = threading.Event()  # Its death must not let the reply end.
    third.die()
    page.open(usher.picker)
    page.shows(PICKS, f"again retried, completed m {second.address} not {first.address}")
    page.shows(PICKS, "dies server lost")
    page.shows(PICKS, "leaves client left")
    kept_open[0].close()


def test_it_says_why_an_endpoint_is_out(fake, gateway, page):
    broken = fake(lambda handler: handler.whole(404, ""), lambda handler: handler.whole(500, ""))
    usher = gateway([broken, fake(vllm(waiting=9))], "--config-text", STOCK)
    page.open(usher.picker)
    page.shows(ENDPOINTS, "unmeasured in use, but its load is unknown")
    broken.metrics = vllm()

    def reasons():
        return [e["reason"] for e in status(usher.picker)["endpoints"] if e["health"] == "ejected"]

    assert "in a row failed" in wait_for(lambda: usher.send(chat()) and reasons(), "ejection")[0]
    terms = status(usher.picker)["picks"][0]["profiles"][0]["candidates"][0]["terms"]
    assert dict(terms)["queue-scorer"] == 1
    page.shows("#event-list", "Now ejected (several replies in a row failed with 500")
    page.find("[value=wrong]").click()
    page.until(lambda: all("failed 500" in row for row in page.texts(PICKS)), "only failures")
    assert len(page.texts(PICKS)) >= 3


def test_a_prefill_pod_has_its_picks_and_cannot_serve_alone(deploy):  # noqa: F811
    usher, (_, _, decoder) = deploy(ROLES, [ALWAYS, WITH_MEDIA, HANDLER])
    assert usher.send(chat()).status == 200
    picks = {e["role"]: (e["picks"], e["helper_picks"]) for e in status(usher.picker)["endpoints"]}
    assert picks == {"encode": (0, 0), "prefill": (0, 1), "decode": (1, 0)}
    decoder.die()
    wait_for(lambda: "no endpoint can decode" in ask(usher.picker)[1], "the outage")


def test_a_shadow_shows_who_served_beside_its_choice(watch, page):  # noqa: F811
    (a, b), shadow, send = watch()
    for count, server in enumerate([b, a], 1):
        send(server, chat("document " * 2000)).read()
        await_count(shadow, count)
    page.open(shadow)
    page.shows("#shadow", "otherwise for 1 of 2")
    page.shows(f"{PICKS}:first-child", f"{b.address} served by {a.address}")


def test_a_thousand_endpoints_can_be_filtered_and_sorted(own, page):
    port = free_port()
    addresses = [f"127.1.{n // 250}.{n % 250 + 1}:{port}" for n in range(1000)]
    picker = own(Picker(f"--endpoints={','.join(addresses)}", "--refresh-metrics-interval=1m"))
    page.open(picker)
    page.shows("#findings", "1000 endpoints are unreachable")
    assert len(page.texts(ENDPOINTS)) == 25
    page.find("#endpoint-table .buttons button").click()
    assert len(page.texts(ENDPOINTS)) == 1000
    page.run("scrollTo(0, 0)")
    for _ in range(2):
        page.find("#endpoint-table th button").click()
    page.await_refresh()
    page.shows(f"{ENDPOINTS}:first-child", addresses[-1])
    page.search("#endpoint-filter", "127.1.2.77:")
    assert len(page.texts(ENDPOINTS)) == 1


def test_in_a_cluster_the_page_and_the_command_need_a_token(own, space, page, tmp_path):
    space.pool(8000)
    space.attach("InferenceObjective", "interactive", priority=10)
    picker = own(Picker(*space.install_chart(replicas=2), env=space.environment("llm-usher")))
    await_health(picker)
    for path in ["status", "status.json"]:
        with pytest.raises(OSError, match="401"):
            fetch(f"http://{picker.metrics_address}/{path}")
    page.open(picker, user=f"anyone:{space.token('admin')}@")
    page.shows("#event-list", "This replica became the leader.")
    page.find("[value=priorities]").click()
    page.shows("#traffic-table", "interactive 10")

    (token := tmp_path / "token").write_text(space.token("admin"))
    assert ask(picker, "--token-file", token)[0] == ask(picker, token=token.read_text())[0] == 1
    for given, advice in [("", "USHER_TOKEN"), (space.token("llm-usher"), "--non-resource-url")]:
        code, text = ask(picker, token=given)
        assert code == 2 and advice in text

    # The Go picker's chart gives no right to check tokens, and the advice must mend that.
    binding = manifest(f"{RBAC}/v1", "ClusterRoleBinding", f"{space.name}:llm-usher")
    subjects = space.get(binding)["subjects"]
    space.delete(binding)
    advice = "--clusterrole=system:auth-delegator"
    wait_for(lambda: advice in ask(picker, token=space.token("llm-usher"))[1], "the advice")
    role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": "system:auth-delegator"}
    space.apply({**binding, "subjects": subjects, "roleRef": role})
    wait_for(lambda: "may not get" in ask(picker, token=space.token("llm-usher"))[1], "a review")
