// The recent traffic by model, adapter, tenant, objective or rewrite.

import { byId, h, named, quiet } from "./dom.js";
import { count, duration, modelName, percent } from "./format.js";
import { Listing, figure } from "./table.js";

const text = (title, width, value) => ({ title, text: width, value, cell: (row) => named(value(row)) });
const errorShare = (row) => (row.errors ? Math.min(1, row.errors / row.requests) : 0);

const SERVING = {
  title: "Endpoints that can serve", value: (row) => row.serving,
  cell: ({ serving, endpoints }) => endpoints == null ? quiet("not listed") : h("span", { class: serving ? null : "critical" }, `${count(serving)} of ${count(endpoints)}`),
};

const FIGURES = [
  figure("Requests", "requests"),
  { title: "Errors", value: errorShare, cell: (row) => [count(row.errors), row.errors > 0 && quiet(` (${percent(errorShare(row))})`)] },
  figure("Running", "running"),
  figure("Waiting", "waiting"),
  figure("First token, median", "first_token_p50_ms", duration),
  figure("First token, 95th", "first_token_p95_ms", duration),
  figure("Hits", "hit_rate", percent),
];

const VIEWS = {
  models: [[text("Model", 30, (row) => modelName(row.name)), SERVING], "No endpoint lists a model, and no request has come."],
  adapters: [
    [text("Adapter", 17, (row) => row.name), text("Base model", 17, (row) => row.base), SERVING, figure("Endpoints that run it", "active")],
    "No endpoint lists a LoRA adapter.",
  ],
  tenants: [[text("Tenant", 30, (row) => row.name)], "No request has come."],
  priorities: [
    [text("Objectives", 30, (row) => row.objectives.join(", ") || "(none)"), figure("Priority", "priority")],
    "The pool has no objectives, and no request has come.",
  ],
  rewrites: [
    [text("Asked for", 16, (row) => row.model), text("Sent as", 16, (row) => row.target_model), text("Rule", 12, (row) => row.rule ?? "(a header)")],
    "No rule or request rewrites a model.",
  ],
};

const subjects = (row) => [row.name, row.base, row.model, row.target_model, row.rule, row.priority?.toString(), ...(row.objectives ?? [])];

const listings = Object.fromEntries(Object.entries(VIEWS).map(([view, [columns, whenEmpty]]) => [view, new Listing({
  label: `Traffic by ${view}`,
  parent: byId("traffic-table"),
  filter: byId("traffic-filter"),
  columns: [...columns, ...FIGURES],
  key: (row) => JSON.stringify([view, row.name, row.model, row.target_model, row.priority]),
  words: subjects,
  usualOrder: (a, b) => (b.serving === 0) - (a.serving === 0) || b.requests - a.requests,
  whenEmpty,
})]));

export function showTraffic(data) {
  const view = byId("traffic-view").querySelector(":checked").value;
  listings[view].show(data.traffic[view]);
  byId("traffic-view").onchange = byId("traffic-filter").oninput = () => showTraffic(data);
}
