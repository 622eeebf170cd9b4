// The sidebar: tables, streams and views, each with its columns and a preview.

import { quote } from "./dialect.js";
import { element, onClick, patch } from "./dom.js";

const HEADINGS = {
  table: "Tables",
  stream: "Streams",
  "external table": "External tables",
  "materialized view": "Materialized views",
  view: "Views",
};

function previewSql({ name, kind }) {
  const isStored = kind === "table" || kind === "materialized view";
  return `${isStored ? "SUBSCRIBE" : "SELECT * FROM"} ${quote(name)}`;
}

function column({ name, type }) {
  return element("li", { title: `${name} ${type}` }, element("span", {}, name), element("small", {}, type));
}

function entry(relation, isOpen) {
  const { name, columns } = relation;
  const preview = { class: "quiet preview", "aria-label": `Preview ${name}`, "data-sql": previewSql(relation) };
  return element(
    "li",
    { class: "relation", "data-key": name },
    element("button", { class: "quiet name", "aria-expanded": String(isOpen), title: name }, element("span", {}, name)),
    element("button", preview, "Preview"),
    isOpen && element("ul", { class: "columns" }, columns.map(column)),
  );
}

/** Returns a function that shows a list of relations. `onPreview` gets the SQL to run. */
export function createCatalog(parent, onPreview) {
  const open = new Set();
  let relations = [];

  function draw() {
    const groups = Object.entries(HEADINGS).map(([kind, heading]) => {
      const members = relations.filter((each) => each.kind === kind).sort((a, b) => a.name.localeCompare(b.name));
      const list = element("ul", {}, members.map((each) => entry(each, open.has(each.name))));
      return members.length > 0 && element("section", { "data-key": kind }, element("h2", {}, heading), list);
    });
    const none = [
      element("h2", {}, "Catalog"),
      element("p", {}, "No tables or views yet."),
      element("button", { class: "example" }, "Run the example"),
    ];
    patch(parent, relations.length > 0 ? groups : none);
  }

  onClick(parent, ".preview", (button) => onPreview(button.dataset.sql));
  onClick(parent, ".name", (button) => {
    const name = button.parentElement.dataset.key;
    if (!open.delete(name)) open.add(name);
    draw();
  });
  return (latest) => {
    relations = latest;
    draw();
  };
}
