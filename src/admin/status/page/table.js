// Tables. A column has a `title` and a `cell`; `text` sets its width, and marks it as not a number.

import { button, h, note, patch } from "./dom.js";
import { count } from "./format.js";

const FIRST_ROWS = 25;
const collator = new Intl.Collator("en", { numeric: true });

export const heading = (column, content = column.title, more = {}) =>
  h("th", { scope: "col", class: column.text ? "text" : null, style: column.text ? `width: ${column.text}%` : null, ...more }, content);

/** On a narrow screen each row is a card, and each cell shows its column's title. */
export const cells = (columns, row) =>
  columns.map(({ title, text, cell }) => h("td", { class: text ? "text" : null, "data-title": title }, h("div", {}, cell(row))));

export const frame = (label, headings, rows) =>
  h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows));

export const plainTable = (label, columns, rows, key = () => null) =>
  frame(label, columns.map((column) => heading(column)), rows.map((row) => h("tr", { key: key(row) }, cells(columns, row))));

function compare(a, b, sign) {
  if (a == null || b == null) return (a == null) - (b == null);
  return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

/**
 * A table that can be filtered, and sorted by each column's `value`. Its rows are put in order when
 * it is first shown and when the reader asks, and never by a refresh. New rows go last.
 */
export class Listing {
  #rows = [];
  #places = new Map();
  #sort = null;
  #showsAll = false;

  constructor(options) {
    Object.assign(this, options);
  }

  show(rows = this.#rows) {
    this.#rows = rows;
    const { key, columns, label } = this;
    const place = (row) => this.#places.get(key(row)) ?? rows.length + this.#places.size;
    const sorted = rows.toSorted((a, b) => this.#compare(a, b));
    const placed = sorted.toSorted((a, b) => place(a) - place(b));
    this.#places = new Map(placed.map((row, at) => [key(row), at]));

    const wanted = this.filter.value.trim().toLowerCase();
    const found = placed.filter((row) => this.words(row).some((word) => word?.toLowerCase().includes(wanted)));
    const shown = this.#showsAll ? found : found.slice(0, FIRST_ROWS);
    const toggle = () => {
      this.#showsAll = !this.#showsAll;
      this.show();
    };
    patch(this.parent,
      !found.length && note(rows.length ? "Nothing matches the filter." : this.whenEmpty),
      found.length > 0 && frame(label, columns.map((column) => this.#heading(column)), shown.map((row) => h("tr", { key: key(row) }, cells(columns, row)))),
      h("div", { class: "buttons" },
        found.length > FIRST_ROWS && button(this.#showsAll ? `Show the first ${FIRST_ROWS}` : `Show all ${count(found.length)}`, toggle),
        found.length > 1 && button("Sort again", () => this.#sortBy(this.#sort))));
  }

  #compare(a, b) {
    const { column, sign } = this.#sort ?? {};
    const order = column ? compare(column.value(a), column.value(b), sign) : this.usualOrder(a, b);
    return order || collator.compare(this.key(a), this.key(b));
  }

  #sortBy(sort) {
    this.#sort = sort;
    this.#places.clear();
    this.show();
  }

  #heading(column) {
    const sign = this.#sort?.column === column ? this.#sort.sign : null;
    const onclick = () => this.#sortBy({ column, sign: sign ? -sign : column.text ? 1 : -1 });
    return heading(column, button(column.title, onclick), { "aria-sort": sign && (sign > 0 ? "ascending" : "descending") });
  }
}

/** A column that shows, and is sorted by, one field. */
export const figure = (title, field, format = count) => ({ title, value: (row) => row[field], cell: (row) => format(row[field]) });
