// Draws one line chart. Its legend gives the figures as text, so none is only in a tooltip.

import { h, quiet } from "./dom.js";
import { clock } from "./format.js";

const SIZE = 1000;

/** The least round number that is no less than `most`. */
function roundUp(most) {
  const unit = 10 ** Math.floor(Math.log10(most));
  return unit * [1, 2, 3, 4, 5, 6, 8, 10].find((factor) => unit * factor >= most);
}

/**
 * `lines` are pairs of a name and its values, one for each of `times`.
 * `cursor` is the place in `times` whose values the legend gives.
 */
export function plot({ title, lines, format, least = 1, whenEmpty }, { times, from, to, cursor, point }) {
  const known = lines.flatMap(([, values]) => values.filter((value) => value != null));
  const top = roundUp(Math.max(least, ...known));
  const x = (time) => (((time - from) / (to - from)) * SIZE).toFixed(1);
  // Each run starts with a line of no length, which shows a value that stands alone as a dot.
  const path = (values) => values.map((value, at) => {
    if (value == null || times[at] < from) return "";
    const place = `${x(times[at])} ${((1 - value / top) * SIZE).toFixed(1)}`;
    return values[at - 1] == null || times[at - 1] < from ? `M${place}h0` : `L${place}`;
  }).join("");
  const entry = ([name, values], at) => {
    const seen = values.filter((value) => value != null);
    return h("li", { key: name },
      h("i", { class: `line-${at % 6}` }), `${name} `, h("b", {}, format(values[cursor])),
      seen.length > 0 && quiet(` peak ${format(Math.max(...seen))}`));
  };
  const onpointermove = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    point(from + ((clientX - left) / width) * (to - from));
  };
  return h("figure", { key: title },
    h("figcaption", {}, title),
    h("div", { class: "plot", "aria-hidden": "true" },
      h("div", { class: "scale" }, [top, 0].map((value) => h("span", {}, format(value)))),
      h("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", onpointermove, onpointerleave: () => point(null) },
        cursor < times.length - 1 && h("path", { class: "cursor", d: `M${x(times[cursor])} 0V${SIZE}` }),
        lines.map(([name, values], at) => h("path", { key: name, class: `line-${at % 6}`, d: path(values) }))),
      h("div", { class: "span" }, [from, to].map((time) => h("span", {}, clock(time))))),
    h("ul", { class: "legend" }, known.length ? lines.map(entry) : h("li", { class: "quiet" }, times.length ? whenEmpty : "The first sample is being taken.")));
}
