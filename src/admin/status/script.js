"use strict";
// Clients choose many of these names, so everything goes into the page as text nodes.

const REFRESH_MS = 2000;
const FIRST_ENDPOINTS = 25;
const FIRST_PICKS = 20;
const MOST_MODELS = 12;

const REASONS = {
  prefix: "It scored best, and holds more of the prompt than the next",
  load: "It scored best, though it holds no more of the prompt than the next",
  tie: "It tied for the best score, and was drawn",
  drawn: "The picker drew it over one that scored higher",
  only_candidate: "No other endpoint passed the filters",
  probe: "It is set aside, and this request was its probe",
  last_resort: "Every endpoint that could serve it was out of use",
};

const HOLD_ENDS = {
  room: "held until a cache had room",
  time_limit: "held until its time limit",
  expiry: "held until the queue's expiry",
  no_space: "not held, for lack of space in the queue",
  drain: "held until usher began to drain",
  client_left: "held until its client left",
  shadow: "usher would have held it",
};

const view = { data: null, sort: null, allEndpoints: false, allPicks: false, latestFetch: 0, shownQuery: null };
const byId = (id) => document.getElementById(id);

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const quiet = (text, tag = "p") => make(tag, { className: "quiet" }, text);
const known = (format) => (value, ...rest) => (value == null ? "–" : format(value, ...rest));
const count = known((n) => n.toLocaleString("en", { maximumFractionDigits: n < 100 ? 3 : 0 }));
const percent = known((share) => `${Math.round(share * 100)}%`);
const time = known((ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`));
const brief = (n) => (n < 1024 ? `${n}` : n < 2 ** 20 ? `${Math.round(n / 1024)}k` : `${+(n / 2 ** 20).toFixed(1)}M`);

/** The first `texts` columns hold text, and the rest numbers. */
function tableParts(headings, rows, texts) {
  const className = (column) => (column < texts ? "text" : "");
  const row = (tag) => (cells) =>
    make("tr", {}, cells.map((cell, column) => make(tag, { className: className(column) }, cell)));
  return [make("thead", {}, row("th")(headings)), make("tbody", {}, rows.map(row("td")))];
}

const ENDPOINT_COLUMNS = [
  ["Endpoint", "name", (name, e) => [make("span", { title: e.address }, name), e.role && quiet(` ${e.role}`, "span")]],
  ["Engine", "engine", known(String)],
  ["Health", "health", (health, e) => [make("span", { className: health }, health), quiet(e.reason && `: ${e.reason}`, "span")]],
  ["Queue", "waiting", count],
  ["Running", "running", count],
  ["KV cache", "kv_usage", known((value) => [percent(value), make("meter", { value, high: 0.8, optimum: 0 })])],
  ["In flight", "in_flight", count],
  ["Picks", "picks", count],
  ["Hits predicted", "predicted_hit_rate", percent],
  ["Hits reported", "reported_hit_rate", percent],
  ["Cache tokens", "cache_tokens", known((tokens, e) => [
    (e.ranks.length ? `${e.ranks.length} × ` : "") + brief(tokens),
    e.device_cache_tokens < tokens ? quiet(` ${brief(e.device_cache_tokens)} on the device`, "span") : null,
  ])],
  ["Prefill speed", "prefill_tokens_per_second", (rate, e) =>
    rate == null ? "–" : [`${count(rate)}/s`, quiet(` ×${e.relative_speed.toFixed(2)}`, "span")]],
];

function compareEndpoints(a, b) {
  if (!view.sort) return (a.health === "healthy") - (b.health === "healthy") || b.in_flight - a.in_flight;
  const [x, y] = [a, b].map((endpoint) => endpoint[view.sort.key]);
  if (x == null || y == null) return (x == null) - (y == null);
  return view.sort.sign * (typeof x === "string" ? x.localeCompare(y, "en", { numeric: true }) : x - y);
}

function sortBy(key, firstSign) {
  view.sort = { key, sign: view.sort?.key === key ? -view.sort.sign : firstSign };
  showEndpoints();
}

function showEndpoints() {
  const wanted = byId("endpoint-filter").value.trim().toLowerCase();
  const matches = (e) => [e.name, e.address, e.role, e.engine, e.health].join(" ").toLowerCase().includes(wanted);
  const found = view.data.endpoints.filter(matches).sort(compareEndpoints);
  const shown = view.allEndpoints ? found : found.slice(0, FIRST_ENDPOINTS);
  const rows = shown.map((e) => ENDPOINT_COLUMNS.map(([, key, format]) => format(e[key], e)));
  const table = byId("endpoints");
  // The headings stay, so that the one with the keyboard's focus keeps it.
  const headings = ENDPOINT_COLUMNS.map(([title, key], column) =>
    make("button", { onclick: () => sortBy(key, column < 3 ? 1 : -1) }, title));
  const [head, body] = tableParts(headings, rows, 3);
  table.tHead ? table.tBodies[0].replaceWith(body) : table.append(head, body);
  ENDPOINT_COLUMNS.forEach(([, key], column) => {
    const order = view.sort?.sign > 0 ? "ascending" : "descending";
    table.tHead.rows[0].cells[column].ariaSort = view.sort?.key === key ? order : null;
  });
  byId("more-endpoints").hidden = shown.length === found.length;
  byId("more-endpoints").textContent = `Show all ${count(found.length)}`;
}

function histogram({ upper_bounds: bounds, counts }) {
  const most = Math.max(...counts);
  if (!most) return quiet("No reply has carried usage.");
  const last = Math.max(counts.findLastIndex(Boolean), 13);
  return make("div", { className: "bars" }, counts.slice(0, last + 1).map((requests, at) => {
    const label = at < bounds.length ? brief(bounds[at]) : "more";
    const bar = make("b");
    bar.style.height = `${Math.ceil((requests / most) * 64)}px`;
    return make("div", { title: `${count(requests)} of up to ${label} tokens` }, bar, make("small", {}, label));
  }));
}

function showModels() {
  const models = view.data.models.toSorted((a, b) => b.requests - a.requests);
  const figures = models.slice(0, MOST_MODELS).map(({ model, target_model: target, requests, input_tokens: tokens, bytes_per_token: bytes }) => {
    const ratio = bytes ? `, ${bytes.toFixed(1)} bytes a token` : "";
    const name = (model || "(not read)") + (target === model ? "" : ` → ${target}`);
    const caption = make("figcaption", { title: name }, make("bdi", {}, name), quiet(` ${count(requests)} requests${ratio}`, "span"));
    return make("figure", {}, caption, histogram(tokens));
  });
  if (models.length > MOST_MODELS) figures.push(quiet(`${count(models.length - MOST_MODELS)} more are in status.json.`));
  byId("models").replaceChildren(...(figures.length ? figures : [quiet("No requests yet.")]));
}

function showQueues() {
  const { saturation, flow_control: flow } = view.data;
  const level = saturation == null ? "No endpoint can serve" : `Saturation is ${percent(saturation)}`;
  if (!flow) return byId("queues").replaceChildren(quiet(`${level}. Flow control is off, so nothing waits for that.`));
  const state = saturation == null ? `${level}, so requests wait.` : `${level}; requests wait from ${percent(flow.ceiling)}.`;
  const rows = flow.queues.map((queue) => [queue.priority, queue.requests, queue.max_requests, queue.bytes].map(count));
  const table = make("table", {}, tableParts(["Priority", "Waiting", "Limit", "Bytes"], rows, 1));
  byId("queues").replaceChildren(quiet(state), rows.length ? table : quiet("Nothing waits."));
}

function showHold() {
  const { hold, endpoints, shadow } = view.data;
  byId("sessions").hidden = hold.lease_ms == null && !hold.requests;
  const waiting = shadow ? `${count(hold.ends.shadow)} requests would have been held`
    : `${count(hold.requests)} requests are held`;
  const summary = quiet(
    `The live sessions would fill ${hold.endpoints_needed.toFixed(1)} endpoints, and there are ${count(endpoints.length)}. ` +
    `A paused session's history is kept for ${time(hold.lease_ms)}. ${waiting}, because each would evict such a history.`);
  const rows = hold.held.map((held) =>
    [held.request_id, held.model, held.fairness_id, count(held.priority), count(held.prompt_tokens), time(held.held_ms), time(held.time_left_ms)]);
  const headings = ["Request", "Model", "Tenant", "Priority", "Prompt tokens", "Held for", "Goes within"];
  byId("hold").replaceChildren(summary, rows.length ? make("table", {}, tableParts(headings, rows, 3)) : "");
}

function explanation(pick) {
  const usage = pick.usage && `${count(pick.usage.input)} tokens in, ${count(pick.usage.cached)} cached, ${count(pick.usage.output)} out`;
  const facts = [
    `Tenant ${pick.fairness_id}, priority ${pick.priority}`,
    pick.target_model !== pick.model && `sent as ${pick.target_model}`,
    pick.hold && HOLD_ENDS[pick.hold],
    pick.served_by && `served by ${pick.served_by}`,
    pick.first_token_ms != null && `first token after ${time(pick.first_token_ms)}`,
    pick.duration_ms != null && `ended after ${time(pick.duration_ms)}`,
    usage,
  ];
  const profiles = pick.profiles.flatMap(({ profile, reason, ranked, candidates }) => {
    const headings = ["Candidate", "Score", "Matched tokens", ...candidates[0].terms.map(([name]) => name)];
    const rows = candidates.map((c) => [c.endpoint, ...[c.score, c.matched_tokens, ...c.terms.map(([, value]) => value)].map(count)]);
    const label = pick.profiles.length > 1 ? `${profile}: ` : "";
    const among = ranked > candidates.length ? ` These are the best of ${count(ranked)}.` : "";
    return [quiet(`${label}${REASONS[reason]}.${among}`), make("table", {}, tableParts(headings, rows, 1))];
  });
  return make("div", {}, quiet(`${facts.filter(Boolean).join("; ")}.`), profiles);
}

function pickRow(pick) {
  const matched = pick.matched_tokens == null ? "–" : `${count(pick.matched_tokens)} of ${count(pick.prompt_tokens)}`;
  const server = pick.served_by ?? (["running", "outside_pool"].includes(pick.outcome) ? "–" : "the same");
  const cells = [
    new Date(pick.time).toLocaleTimeString("en-GB"), pick.request_id, pick.model, pick.endpoint ?? "–",
    pick.reason ?? "–", matched, view.data.shadow ? server : time(pick.wait_ms),
  ].map((text) => make("span", { title: text }, text));
  const outcome = [pick.outcome, pick.status >= 300 && pick.status].filter(Boolean).join(" ");
  cells.push(make("span", { className: pick.endpoint ? pick.outcome : "failed" }, outcome));
  const ontoggle = () => (byId("held").hidden = !isPickOpen());
  return make("details", { ontoggle }, make("summary", {}, cells), explanation(pick));
}

const isPickOpen = () => byId("picks").querySelector("details[open]") != null;

function showPicks() {
  const { picks, shadow } = view.data;
  const headings = ["Time", "Request", "Model", shadow ? "usher's choice" : "Endpoint", "Reason", "Matched tokens",
    shadow ? "Served by" : "Waited", "Outcome"];
  byId("picks").classList.toggle("watching", shadow != null);
  const columns = make("div", { className: "columns" }, headings.map((text) => make("span", {}, text)));
  const none = quiet(byId("request-filter").value ? "No recent request has that id." : "No requests yet.");
  byId("picks").replaceChildren(...(picks.length ? [columns, ...picks.map(pickRow)] : [none]));
  byId("more-picks").hidden = view.allPicks || picks.length < FIRST_PICKS;
  byId("held").hidden = true;
}

function showShadow() {
  const { shadow } = view.data;
  byId("shadow").hidden = !shadow;
  if (!shadow) return;
  const total = Object.values(shadow.choices).reduce((a, b) => a + b);
  byId("shadow").textContent =
    `Shadow mode: usher changes nothing. It would have chosen otherwise for ${count(shadow.choices.other)} of ${count(total)} requests. ` +
    `Estimated gain: ${count(shadow.estimated_gain_tokens)} cached tokens, of ${count(shadow.estimated_prompt_tokens)} in the prompts.`;
}

function showProblem(text) {
  byId("problem").hidden = !text;
  byId("problem").textContent = text || "";
}

function show(replacesPicks) {
  const { pool, version, endpoints, config, config_reload_failed: hasFailed } = view.data;
  const healthy = endpoints.filter((e) => e.health === "healthy").length;
  const inFlight = endpoints.reduce((sum, e) => sum + e.in_flight, 0);
  document.title = `usher: ${pool}`;
  byId("pool").textContent = pool;
  byId("summary").textContent = `${count(healthy)} of ${count(endpoints.length)} endpoints healthy · ${count(inFlight)} in flight · version ${version}`;
  // Setting it anew would end a selection.
  if (byId("config").textContent !== config) byId("config").textContent = config;
  showProblem([
    view.data.pool_failing && "The whole pool is failing: every endpoint answers with errors.",
    hasFailed && "The config file has changed but does not load, so the last good one is in force. The log says why.",
  ].filter(Boolean).join(" "));
  [showShadow, showEndpoints, showModels, showQueues, showHold].forEach((part) => part());
  if (replacesPicks || !isPickOpen()) showPicks();
}

async function refresh() {
  const url = new URL("status.json", location.origin + location.pathname);
  url.searchParams.set("request_id", byId("request-filter").value);
  if (!view.allPicks) url.searchParams.set("picks", FIRST_PICKS);
  const number = ++view.latestFetch;
  try {
    const reply = await fetch(url, { signal: AbortSignal.timeout(10_000) });
    if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
    const data = await reply.json();
    if (number !== view.latestFetch) return;
    view.data = data;
    show(view.shownQuery !== url.search);
    view.shownQuery = url.search;
  } catch (error) {
    showProblem(`usher does not answer (${error.message}), so these figures are old.`);
  }
}

async function keepFresh() {
  if (!view.data || (byId("live").checked && !document.hidden)) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
}

byId("endpoint-filter").oninput = () => view.data && showEndpoints();
byId("request-filter").oninput = refresh;
byId("request-filter").value = new URLSearchParams(location.search).get("request_id") ?? "";
byId("more-endpoints").onclick = () => {
  view.allEndpoints = true;
  showEndpoints();
};
byId("more-picks").onclick = () => {
  view.allPicks = true;
  refresh();
};
keepFresh();
