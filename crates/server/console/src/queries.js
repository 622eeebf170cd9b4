// The running queries: a card for each, with its figures and its plan. Rates are differences between two polls.

import { element, emptyState, onClick, patch } from "./dom.js";
import { bytes, count, duration, rate, UNKNOWN } from "./format.js";

// An older poll, from before the tab was hidden, says nothing of the rate now.
const MAX_GAP_SECONDS = 5;
const KINDS = { query: "Query", job: "Job", view: "View" };
const STEP_FIGURES = ["In", "Out", "Rows in", "Rows out", "Memory"];

function perSecond(now, before, seconds) {
  return Number.isFinite(now) && Number.isFinite(before) && now >= before ? (now - before) / seconds : null;
}

function figure(name, value, { detail, alarming } = {}) {
  const values = element("dd", { class: alarming && "alarming" }, value, detail && element("small", {}, detail));
  return element("div", {}, element("dt", {}, name), values);
}

function figures(query, before, seconds) {
  const { rows_in: rows, late_rows: late, rejected_rows: rejected, spilled_bytes: spilled } = query;
  return element(
    "dl",
    { class: "figures" },
    figure("Input", rate(perSecond(rows, before?.rows_in, seconds)), { detail: `${count(rows)} rows` }),
    figure("Watermark lag", duration(query.watermark_lag_seconds), { detail: query.watermark ?? "no watermark" }),
    figure("Late rows", count(late), { alarming: late > 0 }),
    figure("Rejected rows", count(rejected), { alarming: rejected > 0 }),
    figure("Memory", bytes(query.memory_bytes), { detail: spilled > 0 && `${bytes(spilled)} spilled` }),
  );
}

function stepRow(step, before, seconds) {
  const rates = ["rows_in", "rows_out"].map((name) => rate(perSecond(step[name], before?.[name], seconds)));
  const cells = [...rates, count(step.rows_in), count(step.rows_out), bytes(step.memory_bytes || null)];
  const text = element(
    "th",
    { scope: "row", style: `--indent: ${Math.max(0, step.text.search(/\S/))}` },
    element("code", {}, step.text.trim()),
    step.notes.map((note) => element("p", { class: "note" }, note)),
  );
  return element("tr", {}, text, cells.map((cell) => element("td", { class: "number" }, cell !== UNKNOWN && cell)));
}

function plan({ id, steps }, before, seconds) {
  const headings = STEP_FIGURES.map((name) => element("th", { scope: "col", class: "number" }, name));
  const earlier = (index) => (before?.steps.length === steps.length ? before.steps[index] : null);
  const table = element(
    "table",
    { class: "plan" },
    element("thead", {}, element("tr", {}, element("th", { scope: "col" }, "Plan"), headings)),
    element("tbody", {}, steps.map((step, index) => stepRow(step, earlier(index), seconds))),
  );
  return element("div", { class: "scrolls", role: "group", "aria-label": `Plan of ${id}`, tabindex: 0 }, table);
}

function card(query, before, seconds) {
  const { id, kind, error } = query;
  const title = `${KINDS[kind] ?? kind} ${id}`;
  const header = element(
    "header",
    {},
    element("h3", {}, title),
    element("span", { "data-state": error ? "failed" : "running" }, error ? "Failed" : duration(query.age_seconds)),
    kind !== "view" && element("button", { "data-stops": id, "aria-label": `Stop ${kind} ${id}` }, "Stop"),
  );
  return element(
    "article",
    { class: "card", "data-key": id, "aria-label": title },
    header,
    element("pre", {}, query.sql),
    error && element("p", { class: "failure" }, error),
    figures(query, before, seconds),
    query.steps.length > 0 && plan(query, before, seconds),
  );
}

/** Returns a function that shows one poll of the server's activity. `onStop` gets a query's id. */
export function createQueries(parent, onStop) {
  let last = null;
  onClick(parent, "[data-stops]", (button) => onStop(Number(button.dataset.stops)));

  return (activity) => {
    const seconds = activity.seconds - last?.seconds;
    const earlier = seconds > 0 && seconds < MAX_GAP_SECONDS ? last.queries : [];
    const before = new Map(earlier.map((query) => [query.id, query]));
    const cards = activity.queries.map((query) => card(query, before.get(query.id), seconds));
    const none = emptyState("Nothing is running", "Run a query over a stream in the editor, and its plan shows here.");
    const hadFocus = parent.contains(document.activeElement);
    patch(parent, cards.length > 0 ? cards : [none]);
    // The focus would go to the top of the page with the card that had it.
    if (hadFocus && !parent.contains(document.activeElement)) parent.parentElement.focus();
    last = activity;
  };
}
