// The table of endpoints.

import { byId, h, named } from "./dom.js";
import { brief, count, percent, rate, since } from "./format.js";
import { Listing, figure } from "./table.js";

const FIRST_MODELS = 3;
const DOUBTFUL = ["returning", "draining", "unmeasured", "loading", "halted"];

let now;

const below = (text) => text && h("div", { class: "quiet" }, text);
const gravity = ({ health }) => (health === "healthy" ? 0 : DOUBTFUL.includes(health) ? 1 : 2);
/** The engine's gauges count other clients' requests too. */
const load = (e) => Math.max(e.in_flight, e.waiting + e.running);
const picks = (e) => e.picks + e.helper_picks;

function models({ models: names, model_count: total }) {
  if (!names) return "–";
  const lines = (some) => some.map((name) => h("div", { key: name }, named(name)));
  const unnamed = total - names.length;
  return [
    lines(names.slice(0, FIRST_MODELS)),
    total > FIRST_MODELS && h("details", {},
      h("summary", {}, `${count(total - FIRST_MODELS)} more`),
      lines(names.slice(FIRST_MODELS)),
      below(unnamed > 0 && `The other ${count(unnamed)} are under Traffic.`)),
  ];
}

const COLUMNS = [
  {
    title: "Endpoint", text: 21, value: (e) => e.name,
    cell: (e) => [named(e.name), below([e.address !== e.name && e.address, e.engine, e.role].filter(Boolean).join(" · "))],
  },
  {
    title: "Health", text: 14, value: (e) => -gravity(e),
    cell: (e) => [h("span", { class: ["well", "warning", "critical"][gravity(e)] }, e.health), below(e.reason), below(e.since && since(e.since, now))],
  },
  { title: "Models", text: 13, value: (e) => e.models?.[0], cell: models },
  figure("Queue", "waiting"),
  figure("Running", "running"),
  figure("KV cache", "kv_usage", percent),
  figure("In flight", "in_flight"),
  { title: "Picks", value: picks, cell: (e) => count(picks(e)) },
  {
    title: "Hits (predicted)", value: (e) => e.reported_hit_rate,
    cell: (e) => [percent(e.reported_hit_rate), below(e.predicted_hit_rate != null && `(${percent(e.predicted_hit_rate)})`)],
  },
  {
    title: "Cache tokens", value: (e) => e.cache_tokens,
    cell: (e) => e.cache_tokens == null ? "–" : [
      (e.ranks.length ? `${e.ranks.length} × ` : "") + brief(e.cache_tokens),
      below(e.device_cache_tokens < e.cache_tokens && `${brief(e.device_cache_tokens)} on the device`),
    ],
  },
  {
    title: "Prefill speed", value: (e) => e.prefill_tokens_per_second,
    cell: (e) => [rate(e.prefill_tokens_per_second), below(e.prefill_tokens_per_second != null && `×${e.relative_speed.toFixed(2)}`)],
  },
];

const listing = new Listing({
  label: "Endpoints",
  parent: byId("endpoint-table"),
  filter: byId("endpoint-filter"),
  columns: COLUMNS,
  key: (e) => `${e.name} ${e.address}`,
  words: (e) => [e.name, e.address, e.role, e.engine, e.health, ...(e.models ?? [])],
  usualOrder: (a, b) => gravity(b) - gravity(a) || load(b) - load(a),
  whenEmpty: "The pool has no endpoints.",
});
listing.filter.oninput = () => listing.show();

export function showEndpoints(data) {
  now = data.time;
  listing.show(data.endpoints);
}

export function showOnlyEndpoints(filter) {
  listing.filter.value = filter;
  listing.show();
  listing.filter.focus();
  byId("endpoints").scrollIntoView();
}
