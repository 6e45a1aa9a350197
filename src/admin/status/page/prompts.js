// A histogram of each model's prompt lengths.

import { button, byId, h, named, note, patch, quiet } from "./dom.js";
import { brief, count, counted, modelName } from "./format.js";

const FIRST_MODELS = 6;
let showsAll = false;
/** The busiest models go first, and then keep their places. */
let order = [];

const keyOf = ({ model, target_model: target }) => JSON.stringify([model, target]);

function bars({ upper_bounds: bounds, counts }) {
  const most = Math.max(...counts);
  const [first, last] = [counts.findIndex(Boolean), counts.findLastIndex(Boolean)];
  const bar = (requests, at) => at >= first && at <= last &&
    h("li", { key: at },
      quiet(at < bounds.length ? `up to ${brief(bounds[at])}` : "more"),
      h("i", { style: `width: ${(requests / most) * 100}%` }),
      count(requests));
  return h("ul", { class: "bars" }, counts.map(bar));
}

function histogram(each) {
  const { model, target_model: target, requests, input_tokens: tokens, bytes_per_token: bytes } = each;
  const measured = tokens.counts.reduce((a, b) => a + b);
  const ratio = bytes ? ` A token is ${bytes.toFixed(1)} bytes.` : "";
  return h("figure", { key: keyOf(each) },
    h("figcaption", {}, named(modelName(model)), target !== model && [" → ", named(target)]),
    note(`${count(measured)} of ${counted(requests, "request")} reported their tokens.${ratio}`),
    measured > 0 && bars(tokens));
}

export function showPrompts(data) {
  const models = new Map(data.models.toSorted((a, b) => b.requests - a.requests).map((each) => [keyOf(each), each]));
  order = [...new Set([...order, ...models.keys()])].filter((key) => models.has(key));
  const toggle = () => {
    showsAll = !showsAll;
    showPrompts(data);
  };
  patch(byId("models"),
    !order.length && note("No request has come."),
    h("div", { class: "tiles" }, (showsAll ? order : order.slice(0, FIRST_MODELS)).map((key) => histogram(models.get(key)))),
    order.length > FIRST_MODELS && button(showsAll ? "Show fewer models" : `Show all ${count(order.length)} models`, toggle));
}
