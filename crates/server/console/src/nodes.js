// The processes of a cluster, above its queries. A lone process shows nothing.

import { element, patch } from "./dom.js";
import { bytes, count } from "./format.js";

const COLUMNS = [
  ["Threads", (node) => count(node.threads)],
  ["Rows read", (node) => count(node.rows_in)],
  ["State", (node) => bytes(node.memory_bytes)],
  ["Sent", (node) => bytes(node.sent_bytes)],
  ["Received", (node) => bytes(node.received_bytes)],
];

function row(node) {
  return element(
    "tr",
    { "data-key": node.node },
    element("th", { scope: "row" }, `${node.node} `, element("code", {}, node.address)),
    COLUMNS.map(([, cell]) => element("td", { class: "number" }, cell(node))),
  );
}

export function showNodes(parent, { nodes }) {
  parent.hidden = nodes.length < 2;
  if (parent.hidden) return;
  const headings = [
    element("th", { scope: "col" }, "Node"),
    ...COLUMNS.map(([name]) => element("th", { scope: "col", class: "number" }, name)),
  ];
  const head = element("thead", {}, element("tr", {}, headings));
  patch(parent, [element("table", { class: "matrix" }, head, element("tbody", {}, nodes.map(row)))]);
}
