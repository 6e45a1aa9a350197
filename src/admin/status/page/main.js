// Keeps the page fresh, unless it is paused or hidden.

import { showCharts } from "./charts.js";
import { byId, h, patch } from "./dom.js";
import { showEndpoints } from "./endpoints.js";
import { showEvents } from "./events.js";
import { read } from "./feed.js";
import { showHeader } from "./header.js";
import { showPrompts } from "./prompts.js";
import { showQueues } from "./queues.js";
import { isSameChoice, requestQuery, showRequests } from "./requests.js";
import { showSummary } from "./summary.js";
import { showTraffic } from "./traffic.js";

const REFRESH_MS = 2000;
const TYPING_MS = 150;

const showConfig = ({ config }) => patch(byId("config-text"), h("pre", {}, config));
const PARTS = [showSummary, showEvents, showCharts, showEndpoints, showTraffic, showPrompts, showQueues, showConfig];

const state = { data: null, query: null, readAt: 0, failure: null, isPaused: false };
let latestRead = 0;
let typing;

/** While the page is paused, a search changes the list of requests and nothing else. */
async function refresh() {
  const [number, query] = [++latestRead, requestQuery()];
  const isFrozen = state.isPaused && state.data != null;
  if (isFrozen && isSameChoice(state.query, query)) return showRequests(state.data, state.query);
  const { data, failure } = await read(query).then((data) => ({ data }), (error) => ({ failure: error.message }));
  if (number !== latestRead) return;
  state.failure = failure;
  if (data && !isFrozen) {
    Object.assign(state, { data, query, readAt: Date.now() });
    PARTS.forEach((show) => show(data));
  }
  if (data) showRequests(data, query);
  showHeader(state);
}

const refreshIfLive = () => (!state.data || !(state.isPaused || document.hidden)) && refresh();

async function keepFresh() {
  try {
    await refreshIfLive();
  } finally {
    setTimeout(keepFresh, REFRESH_MS);
  }
}

byId("pause").onclick = () => {
  state.isPaused = !state.isPaused;
  // A reply that is on its way must not change the page after this.
  latestRead++;
  showHeader(state);
  refreshIfLive();
};
byId("request-filter").oninput = byId("request-kind").onchange = () => {
  clearTimeout(typing);
  typing = setTimeout(refresh, TYPING_MS);
};
document.onvisibilitychange = refreshIfLive;
setInterval(() => showHeader(state), 1000);

const linked = new URLSearchParams(location.search).get("request_id");
byId("request-filter").value = linked ?? "";
keepFresh().then(() => linked && byId("requests").scrollIntoView());
