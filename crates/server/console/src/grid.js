// A result's table. Only the rows in sight are elements, so a snapshot costs the same however many it has.

import { element, onClick, patch } from "./dom.js";
import { count } from "./format.js";
import { isNumber } from "./types.js";

export const MAX_COLUMNS = 200;
const ROW_PIXELS = 26;
const SPARE_ROWS = 6;
const MAX_CELL_CHARACTERS = 300;
// A column is cut off at its share of the first width, but is never narrower than the second.
const TABLE_CHARACTERS = 200;
const COLUMN_CHARACTERS = 48;

const nullMark = () => element("span", { class: "null" }, "NULL");
const alignment = (column) => (isNumber(column) ? "number" : null);
const oneLine = (text) =>
  (text.length > MAX_CELL_CHARACTERS ? `${text.slice(0, MAX_CELL_CHARACTERS)}…` : text).replace(/\r?\n/g, "↵");

/** `dialog` shows one row in full. */
export function createGrid(scroller, dialog) {
  const table = scroller.querySelector("table");
  const [head, body] = [table.tHead, table.tBodies[0]];
  let columns = [];
  let shown = [];
  let widths = [];
  let rows = [];
  let current = null;
  let grows = false;
  // This is true while the grid scrolls to keep the last row in sight.
  let follows = false;
  table.style.setProperty("--row", `${ROW_PIXELS}px`);

  const pageRows = () => Math.max(1, Math.floor((scroller.clientHeight - head.offsetHeight) / ROW_PIXELS));

  /** Columns only widen, so that they hold still while rows change. */
  function drawHead() {
    const most = Math.max(COLUMN_CHARACTERS, TABLE_CHARACTERS / shown.length);
    const longest = (index) => rows.reduce((width, row) => Math.max(width, (row[index] ?? "NULL").length), 0);
    widths = widths.map((width, index) => Math.min(most, Math.max(width, longest(index))));
    const cells = shown.map((column, index) => {
      const style = `width: calc(${widths[index]}ch + 26px)`;
      const attributes = { scope: "col", class: alignment(column), title: column.name, style };
      return element("th", attributes, element("span", {}, column.name), element("small", {}, column.type));
    });
    patch(head, [element("tr", { "aria-rowindex": 1 }, cells, element("td", { "aria-hidden": "true" }))]);
  }

  function rowElement(index) {
    const cells = shown.map((column, at) => {
      const cell = rows[index][at];
      return element("td", { class: alignment(column) }, cell === null ? nullMark() : oneLine(cell));
    });
    const position = { id: `row-${index}`, "data-key": index, "aria-rowindex": index + 2 };
    const attributes = { ...position, "aria-selected": String(index === current) };
    return element("tr", attributes, cells, element("td", { "aria-hidden": "true" }));
  }

  function drawBody() {
    if (scroller.clientHeight === 0) return;
    const page = pageRows();
    const top = Math.min(follows ? Infinity : Math.floor(scroller.scrollTop / ROW_PIXELS), rows.length - page);
    const first = Math.max(0, top - SPARE_ROWS);
    const end = Math.min(rows.length, first + page + 2 * SPARE_ROWS);
    // The style sheet makes these into blank space.
    body.style.setProperty("--above", `${first * ROW_PIXELS}px`);
    body.style.setProperty("--below", `${(rows.length - end) * ROW_PIXELS}px`);
    patch(body, Array.from({ length: end - first }, (_, offset) => rowElement(first + offset)));
    if (current !== null && current >= first && current < end) {
      table.setAttribute("aria-activedescendant", `row-${current}`);
    } else {
      table.removeAttribute("aria-activedescendant");
    }
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  }

  function choose(index) {
    current = Math.max(0, Math.min(rows.length - 1, index));
    follows = grows && current === rows.length - 1;
    const least = (current + 1) * ROW_PIXELS + head.offsetHeight - scroller.clientHeight;
    scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, least), current * ROW_PIXELS);
    drawBody();
  }

  function showRow() {
    const row = rows[current];
    if (!row) return;
    const field = ({ name }, at) => [element("dt", {}, name), element("dd", {}, row[at] ?? nullMark())];
    dialog.querySelector("h2").textContent = `Row ${count(current + 1)}`;
    dialog.querySelector("dl").replaceChildren(...columns.flatMap(field));
    dialog.showModal();
  }

  table.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || rows.length === 0) return;
    const page = pageRows();
    const steps = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page };
    const firstInSight = Math.ceil(scroller.scrollTop / ROW_PIXELS);
    if (event.key in steps) choose(current === null ? firstInSight : current + steps[event.key]);
    else if (event.key === "Home") choose(0);
    else if (event.key === "End") choose(rows.length - 1);
    else if (event.key === "Enter") showRow();
    else return;
    event.preventDefault();
  });
  onClick(body, "tr", (row) => choose(Number(row.dataset.key)));
  body.addEventListener("dblclick", showRow);
  scroller.addEventListener("scroll", () => {
    if (scroller.clientHeight === 0) return;
    follows = grows && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < ROW_PIXELS / 2;
    drawBody();
  });
  new ResizeObserver(drawBody).observe(scroller);

  function show(latest) {
    rows = latest;
    table.setAttribute("aria-rowcount", rows.length + 1);
    drawHead();
    drawBody();
  }

  return {
    show,
    start(result) {
      columns = result.columns;
      shown = columns.slice(0, MAX_COLUMNS);
      widths = shown.map(({ name, type }) => Math.max(name.length, type.length));
      current = null;
      follows = grows = result.unbounded && !result.updates;
      scroller.scrollTo(0, 0);
      show([]);
    },
  };
}
