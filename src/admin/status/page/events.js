// The latest changes, newest first.

import { button, byId, h, patch } from "./dom.js";
import { clock, count } from "./format.js";
import { LEVELS } from "./summary.js";

const FIRST_EVENTS = 5;
let showsAll = false;

export function showEvents(data) {
  const entry = ({ number, time, level, text }) =>
    h("li", { key: `${data.started} ${number}` },
      h("time", { datetime: time, class: "quiet" }, clock(time)),
      h("div", {}, level !== "note" && [h("b", { class: level }, LEVELS[level]), " "], text));
  const toggle = () => {
    showsAll = !showsAll;
    showEvents(data);
  };
  const { events } = data;
  patch(byId("event-list"),
    h("ol", { class: "entries" }, (showsAll ? events : events.slice(0, FIRST_EVENTS)).map(entry)),
    events.length > FIRST_EVENTS && button(showsAll ? "Show fewer events" : `Show all ${count(events.length)} events`, toggle));
}
