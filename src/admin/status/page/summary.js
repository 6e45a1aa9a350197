// Whether the pool is well, and if not, why and since when.

import { button, byId, h, note, patch } from "./dom.js";
import { showOnlyEndpoints } from "./endpoints.js";
import { age, count, since } from "./format.js";
import { showWrongRequests } from "./requests.js";

export const LEVELS = { critical: "Critical", warning: "Warning", note: "Note" };

function lead({ key, endpoints, models }) {
  const [kind, state] = key.split("/");
  if (kind === "errors") return button("Show requests", showWrongRequests);
  const filter = endpoints.length === 1 ? endpoints[0] : (state ?? models[0]);
  return filter != null && button("Show endpoints", () => showOnlyEndpoints(filter));
}

function shadowNote({ choices, estimated_gain_tokens: gain, estimated_prompt_tokens: tokens }) {
  const total = Object.values(choices).reduce((a, b) => a + b);
  return h("p", { id: "shadow" },
    `This is a shadow, which changes nothing. It would have chosen otherwise for ${count(choices.other)} of ${count(total)} requests, ` +
    `for an estimated gain of ${count(gain)} cached tokens, of ${count(tokens)} in the prompts.`);
}

export function showSummary({ summary, shadow, time, started, version }) {
  const problem = (each) =>
    h("li", { key: each.key },
      h("b", { class: each.level }, LEVELS[each.level]),
      h("div", {}, each.text, h("div", { class: "quiet" }, since(each.since, time))),
      lead(each));
  byId("summary").className = summary.well ? "well" : summary.problems[0].level;
  patch(byId("headline"), summary.headline);
  patch(byId("findings"),
    h("p", {}, summary.detail),
    h("ul", { class: "entries" }, summary.problems.map(problem)),
    shadow && shadowNote(shadow),
    note(`usher ${version} has run for ${age(new Date(time) - new Date(started))}, and knows nothing from before that.`));
}
