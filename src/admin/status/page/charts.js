// The charts of the last 15 minutes, and the cursor that they share.

import { byId, patch } from "./dom.js";
import { clock, count, duration, percent, rate } from "./format.js";
import { plot } from "./plot.js";

const ERRORS = {
  server_error: "Server error",
  error_in_reply: "Error in the reply",
  refused: "Refused by an engine",
  stalled: "Stalled",
  empty_reply: "Empty reply",
  cut_reply: "Reply cut short",
  bad_request: "Bad request",
  left: "Closed early",
  saturated: "Pool full",
  unavailable: "No endpoint",
  internal: "usher's own fault",
};

/** The charts begin at usher's start, if that was lately. */
const SHORTEST_SPAN_MS = 120_000;

/** The cursor is at a time, and not at a place, so that a refresh does not change its figures. */
const state = { data: null, chosen: null, pointed: null };

const chartsOf = (history) => [
  { title: "Requests", format: rate, lines: [["Routed or refused", history.requests_per_second]] },
  {
    title: "Errors by kind", format: rate, whenEmpty: "No request has failed.",
    lines: Object.entries(history.errors_per_second).map(([kind, values]) => [ERRORS[kind] ?? kind, values]),
  },
  {
    title: "Time to the first token", format: duration, whenEmpty: "No streamed reply has ended.",
    lines: [["Median", history.first_token_p50_ms], ["95th percentile", history.first_token_p95_ms]],
  },
  {
    title: "Cache hit rate", format: percent, whenEmpty: "No prompt has been looked up.",
    lines: [["Reported", history.reported_hit_rate], ["Predicted", history.predicted_hit_rate]],
  },
  { title: "On the endpoints", format: count, lines: [["In flight", history.in_flight], ["In engines' queues", history.in_engine_queues]] },
  { title: "Waiting in usher", format: count, lines: [["Queued", history.queued], ["Held", history.held]] },
];

function move(change) {
  Object.assign(state, change);
  showCharts(state.data);
}

export function showCharts(data) {
  state.data = data;
  const { history } = data;
  const [times, to] = [history.unix_ms, +new Date(data.time)];
  const wanted = state.pointed ?? state.chosen ?? Infinity;
  const cursor = Math.max(0, times.findLastIndex((time) => time <= wanted + history.interval_ms / 2));
  const span = Math.min(history.window_ms, Math.max(SHORTEST_SPAN_MS, to - new Date(data.started)));
  const axis = { times, from: to - span, to, cursor, point: (pointed) => move({ pointed }) };
  patch(byId("charts"), chartsOf(history).map((chart) => plot(chart, axis)));

  const slider = byId("cursor");
  slider.min = Math.min(0, 1 - times.length);
  slider.value = cursor + 1 - times.length;
  slider.oninput = () => move({ pointed: null, chosen: +slider.value < 0 ? times.at(slider.value - 1) : null });
  slider.ariaValueText = wanted === Infinity || !times.length ? "the latest sample" : clock(times[cursor]);
  patch(byId("cursor-time"), slider.ariaValueText);
}
