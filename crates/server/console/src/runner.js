// Runs one script at a time, and shows what comes of it: its state, messages, error and latest result.

import { createChart } from "./chart.js";
import { byId, element, setText } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { createGrid, MAX_COLUMNS } from "./grid.js";
import * as server from "./server.js";

const MAX_MESSAGES = 200;

function describeRows({ columns, unbounded, updates }, { rows, total, changes }) {
  const part = rows.length < total ? `${unbounded && !updates ? "latest" : "first"} ${count(rows.length)} of ` : "";
  const facts = [
    part + plural(total, "row"),
    updates && plural(changes, "change"),
    columns.length > MAX_COLUMNS && `first ${MAX_COLUMNS} of ${plural(columns.length, "column")}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function showError({ message, hints = [], sqlstate }) {
  byId("error").hidden = false;
  byId("error").replaceChildren(
    element("p", {}, element("strong", {}, message), sqlstate && element("small", {}, `SQLSTATE ${sqlstate}`)),
    ...hints.map((hint) => element("p", {}, `Hint: ${hint}`)),
  );
}

function addMessage(text, kind) {
  const list = byId("messages");
  list.hidden = false;
  list.append(element("li", { class: kind }, text));
  if (list.childElementCount > MAX_MESSAGES) list.firstChild.remove();
  list.scrollTop = list.scrollHeight;
}

function showState(state, text) {
  byId("state").dataset.state = state;
  setText(byId("state"), text);
  // A button that is `disabled` would lose the focus.
  byId("stop").setAttribute("aria-disabled", state !== "running");
}

/** `onStatement` is called after each statement that may have changed the catalog. */
export function createRunner(onStatement) {
  const grid = createGrid(byId("rows"), byId("row"));
  const chart = createChart();
  const chartToggle = byId("show-chart");
  let wantsChart = true;
  let running = null;
  let result = null;

  function placeChart() {
    chartToggle.setAttribute("aria-pressed", wantsChart);
    byId("chart").hidden = chartToggle.hidden || !wantsChart;
  }
  chartToggle.addEventListener("click", () => {
    wantsChart = !wantsChart;
    placeChart();
  });

  const handlers = {
    columns(started) {
      result = started;
      byId("result").hidden = byId("no-rows").hidden = false;
      chartToggle.hidden = !chart.start(result);
      placeChart();
      grid.start(result);
      setText(byId("count"), "");
      setText(byId("no-rows"), "Waiting for rows…");
      showState("running", result.unbounded ? "Live" : "Running");
    },
    snapshot(snapshot) {
      byId("no-rows").hidden = snapshot.rows.length > 0;
      setText(byId("count"), describeRows(result, snapshot));
      grid.show(snapshot.rows);
      chart.show(snapshot.rows);
    },
    done({ command, rows }) {
      if (command === "SELECT") return;
      addMessage(rows === null ? command : `${command}: ${plural(rows, "row")}`, "done");
      onStatement();
    },
    warning: ({ message }) => addMessage(`Warning: ${message}`, "warning"),
  };

  function reset(source) {
    for (const id of ["welcome", "error", "messages", "result", "show-chart"]) byId(id).hidden = true;
    for (const id of ["messages", "count"]) byId(id).replaceChildren();
    byId("outcome").hidden = false;
    setText(byId("source"), source);
    showState("running", "Running");
  }

  return {
    recolour: chart.recolour,
    stop: () => running?.abort(),
    /** Stops any earlier script and runs this one. `source` names it if it is not in the editor. Returns its error or null. */
    async run(sql, source = "") {
      running?.abort();
      const mine = (running = new AbortController());
      const startMs = performance.now();
      reset(source);
      const error = await server.run(sql, handlers, mine.signal).catch((error) => error);
      if (running !== mine) return null;
      running = null;
      setText(byId("no-rows"), "No rows");
      if (mine.signal.aborted) {
        showState("stopped", "Stopped");
      } else if (error) {
        showState("failed", "Failed");
        showError(error);
        return error;
      } else {
        showState("done", `Done in ${duration((performance.now() - startMs) / 1000)}`);
      }
      return null;
    },
  };
}
