// Which views read which arrangements: a matrix, with the most shared first.

import { element, emptyState, patch } from "./dom.js";
import { bytes, count, plural } from "./format.js";

const isShared = ({ readers }) => readers.size > 1;
const heading = (text, kind) => element("th", { scope: "col", class: kind }, text);

function row(arrangement, everyReader) {
  const { id, name, key, readers } = arrangement;
  const mark = (reader) => element("i", { role: "img", "aria-label": `read by ${reader}`, title: reader });
  return element(
    "tr",
    { "data-key": id, class: isShared(arrangement) && "shared" },
    element("th", { scope: "row" }, element("code", {}, name, key && element("span", {}, ` by (${key})`))),
    element("td", { class: "number" }, count(arrangement.rows)),
    element("td", { class: "number" }, bytes(arrangement.bytes)),
    element("td", { class: "number readers" }, `${isShared(arrangement) ? "shared by " : ""}${readers.size}`),
    everyReader.map((reader) => element("td", { class: "reader" }, readers.has(reader) && mark(reader))),
  );
}

export function showSharing(parent, activity) {
  if (activity.arrangements.length === 0) {
    const advice = "Create a table and some materialized views of it, and what they share shows here.";
    return patch(parent, [emptyState("No arrangements yet", advice)]);
  }
  const arrangements = activity.arrangements
    .map((each) => ({ ...each, readers: new Set(each.readers) }))
    .sort((a, b) => b.readers.size - a.readers.size || a.id - b.id);
  const readers = [...new Set(arrangements.flatMap(({ readers }) => [...readers]))].sort();
  const summary = [
    plural(arrangements.length, "arrangement"),
    `${count(arrangements.filter(isShared).length)} shared`,
    `${bytes(arrangements.reduce((sum, each) => sum + each.bytes, 0))} in all`,
  ];
  const headings = [
    heading("Arrangement"),
    ...["Rows", "Size", "Readers"].map((name) => heading(name, "number")),
    ...readers.map((name) => heading(element("code", {}, name), "reader")),
  ];
  const matrix = element(
    "table",
    { class: "matrix" },
    element("thead", {}, element("tr", {}, headings)),
    element("tbody", {}, arrangements.map((each) => row(each, readers))),
  );
  patch(parent, [
    element("p", { class: "summary" }, summary.join(" · ")),
    element("div", { class: "card scrolls", role: "group", "aria-label": "Readers", tabindex: 0 }, matrix),
  ]);
}
