// The requests that wait, run or have ended, and the search for one by its id.
//
// New requests would push rows away from under the reader. So while the list is in use it keeps its
// rows, and only what they say is brought up to date.

import { button, byId, h, isSelected, named, note, patch, quiet } from "./dom.js";
import { explanation, outcomeOf } from "./explain.js";
import { read } from "./feed.js";
import { clock, counted, duration, modelName, percent } from "./format.js";
import { cells, figure, frame, heading, plainTable } from "./table.js";

const FIRST_PICKS = 20;
const MORE_PICKS = 100;
const MOST_PICKS = 1000;
const FIRST_WAITING = 5;
/** A server's loss is noticed a little after its streams end. */
const SETTLING_MS = 5000;

const search = byId("request-filter");
const list = byId("picks");
const state = {
  /** The reply that the list is drawn from, and the query that it answered. */
  data: null,
  query: null,
  picks: [],
  opened: new Set(),
  isExtended: false,
  wantsNewest: false,
  hasOlder: false,
  showsAllWaiting: false,
};

const chosen = () => ({ request_id: search.value.trim(), only: byId("request-kind").querySelector(":checked").value });
const isInUse = () => state.isExtended || state.opened.size > 0 || list.matches(":hover, :focus-within") || isSelected(list);
const mayChange = (pick) => pick.outcome === "running" || (pick.error != null && pick.age_ms - pick.duration_ms < SETTLING_MS);

/** What to ask status.json for. */
export function requestQuery() {
  const followed = state.picks.filter((pick) => mayChange(pick) || state.opened.has(pick.number));
  return { ...chosen(), picks: FIRST_PICKS, follow: followed.map((pick) => pick.number).join(",") };
}

export const isSameChoice = (a, b) => a?.request_id === b.request_id && a?.only === b.only;

export function showRequests(data, query) {
  // After a restart, the same numbers mean other requests.
  const isSameList = isSameChoice(state.query, query) && state.data.started === data.started;
  if (isSameList && isInUse() && !state.wantsNewest) {
    const latest = new Map([...data.followed, ...data.picks].map((pick) => [pick.number, pick]));
    const asked = new Set(query.follow.split(",").map(Number));
    const unlisted = (pick) => (pick.outcome === "running" && asked.has(pick.number) ? { ...pick, outcome: "forgotten" } : pick);
    state.picks = state.picks.map((pick) => latest.get(pick.number) ?? unlisted(pick));
    if (query.request_id || !state.picks.length) append(data.picks);
  } else {
    Object.assign(state, { picks: data.picks, opened: new Set(), isExtended: false, hasOlder: data.pick_matches > data.picks.length });
  }
  Object.assign(state, { data, query, wantsNewest: false });
  draw();
}

function append(picks) {
  const shown = new Set(state.picks.map((pick) => pick.number));
  state.picks = [...state.picks, ...picks.filter((pick) => !shown.has(pick.number))].slice(0, MOST_PICKS);
}

async function showOlder() {
  const { query, picks } = state;
  // An exact id is listed first, and so is out of order.
  const isExact = (pick) => query.request_id !== "" && pick.request_id === query.request_id;
  const before = isExact(picks.at(-1)) ? null : picks.at(-1).number;
  const older = await read({ ...chosen(), before, picks: MORE_PICKS + (before ? 0 : picks.length) }).catch(() => null);
  if (!older || !isSameChoice(state.query, query)) return;
  append(older.picks);
  Object.assign(state, { isExtended: true, hasOlder: older.pick_matches > older.picks.length && state.picks.length < MOST_PICKS });
  draw();
}

function showNewest() {
  state.wantsNewest = true;
  search.dispatchEvent(new Event("input"));
}

export function showWrongRequests() {
  byId("request-kind").querySelector("[value=wrong]").checked = true;
  search.value = "";
  showNewest();
  search.focus();
  byId("requests").scrollIntoView();
}

function toggle({ number }) {
  if (!state.opened.delete(number)) state.opened.add(number);
  draw();
}

function server(pick) {
  if (state.data.shadow) return [named(pick.endpoint ?? "–"), pick.served_by && h("div", { class: "quiet" }, "served by ", named(pick.served_by))];
  return [named(pick.served_by ?? pick.endpoint ?? "–"), pick.served_by && h("div", { class: "quiet" }, "not ", named(pick.endpoint))];
}

function outcome(pick) {
  const [words, , colour] = outcomeOf(pick);
  return [h("span", { class: colour }, words), pick.attempts > 1 && quiet(` attempt ${pick.attempt} of ${pick.attempts}`)];
}

const PICK_COLUMNS = [
  {
    title: "Request", text: 27,
    cell: (pick) => [
      button("", () => toggle(pick), { class: "opener", "aria-expanded": state.opened.has(pick.number), "aria-label": `Details of request ${pick.request_id}` }),
      named(pick.request_id || "(no id)"),
    ],
  },
  { title: "Outcome", text: 11, cell: outcome },
  { title: "Model", text: 15, cell: (pick) => named(modelName(pick.model)) },
  { title: "Endpoint", text: 21, cell: server },
  { title: "Arrived", cell: (pick) => clock(pick.time) },
  { title: "Waited", cell: (pick) => duration(pick.wait_ms) },
  { title: "Duration", cell: (pick) => duration(pick.outcome === "running" ? pick.age_ms : pick.duration_ms) },
  { title: "Matched", cell: (pick) => percent(pick.endpoint && pick.prompt_tokens ? pick.matched_tokens / pick.prompt_tokens : null) },
];

const WAITING_COLUMNS = [
  { title: "Waiting request", text: 27, cell: (row) => named(row.request_id || "(no id)") },
  { title: "Why", text: 11, cell: (row) => (row.held ? `held, for up to ${duration(row.time_left_ms)} more` : "queued until an endpoint has room") },
  { title: "Model", text: 15, cell: (row) => named(modelName(row.model)) },
  { title: "Tenant", text: 21, cell: (row) => named(row.fairness_id) },
  figure("Priority", "priority"),
  figure("Waited", "wait_ms", duration),
  figure("Place", "position"),
  figure("Prompt tokens", "prompt_tokens"),
];

function drawWaiting() {
  const { matches, requests } = state.data.waiting;
  const rows = state.query.only ? [] : requests.slice(0, state.showsAllWaiting ? Infinity : FIRST_WAITING);
  const toggleAll = () => {
    state.showsAllWaiting = !state.showsAllWaiting;
    drawWaiting();
  };
  const isUnique = (row) => row.request_id && rows.filter((other) => other.request_id === row.request_id).length === 1;
  patch(byId("waiting"), rows.length > 0 && [
    note(`${counted(matches, "request")} in usher's queue${matches > rows.length ? `; these are the first ${rows.length}` : ""}.`),
    plainTable("Waiting requests", WAITING_COLUMNS, rows, (row) => (isUnique(row) ? row.request_id : null)),
    requests.length > FIRST_WAITING && button(state.showsAllWaiting ? "Show fewer that wait" : "Show more that wait", toggleAll),
  ]);
}

function countText() {
  const { data, picks } = state;
  if (picks.length) return `${counted(data.pick_matches, "request")} on record. ${isInUse() ? "The list keeps its rows while you use it." : "The newest are first."}`;
  if (!search.value.trim()) return "No such request has been routed or refused.";
  return data.waiting.matches ? "" : "No request on record has that id. It may be too old, or have gone to another replica.";
}

function draw() {
  const rows = (pick) => [
    h("tr", { key: pick.number }, cells(PICK_COLUMNS, pick)),
    state.opened.has(pick.number) && h("tr", { key: `${pick.number} details`, class: "details" }, h("td", { colspan: PICK_COLUMNS.length, class: "text" }, explanation(pick))),
  ];
  drawWaiting();
  patch(byId("request-count"), countText());
  patch(list, state.picks.length > 0 && frame("Requests", PICK_COLUMNS.map((column) => heading(column)), state.picks.map(rows)));
  patch(byId("pick-buttons"), state.picks.length > 0 && [
    // It stays when there are no more, since it may have the focus.
    button("Show older", () => state.hasOlder && showOlder(), { "aria-disabled": !state.hasOlder }),
    button("Show the newest", showNewest),
  ]);
}
