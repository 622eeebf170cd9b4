// A result's chart: the choice of its columns, and the snapshots so far of a result that updates.

import { byId, element, setText } from "./dom.js";
import { count } from "./format.js";
import { createPlot } from "./plot.js";
import { ALL, ARRIVAL, buildSeries, candidates, complete, NONE, timedRows } from "./series.js";

const HISTORY_SNAPSHOTS = 600;
const HISTORY_ROWS = 50;

export function createChart() {
  const canvas = byId("plot");
  const plot = createPlot(canvas, byId("legend"));
  const menus = { time: byId("chart-time"), value: byId("chart-value"), key: byId("chart-key") };
  let columns = [];
  let offered = null;
  let chosen = {};
  let rows = [];
  let history = [];
  let keys = [];
  let drawn = null;

  function draw() {
    if (!offered || canvas.clientWidth === 0) return;
    const choice = complete(chosen, offered, rows);
    if (JSON.stringify(choice) !== drawn) {
      drawn = JSON.stringify(choice);
      keys = [];
      for (const [name, menu] of Object.entries(menus)) menu.value = choice[name];
    }
    const byArrival = choice.time === ARRIVAL;
    const series = buildSeries(timedRows(choice.time, rows, history), columns, choice, keys);
    keys = series.keys;
    plot.show(series, byArrival);
    const notes = [
      series.labels.length === 0 ? "Nothing to chart yet." : "Times are in UTC.",
      series.total > series.labels.length && `Showing ${series.labels.length} of ${count(series.total)} series.`,
      byArrival && rows.length > HISTORY_ROWS && `Only the first ${HISTORY_ROWS} rows are followed.`,
      series.overlaps && "Where rows share a time, the last is drawn.",
    ];
    setText(byId("chart-note"), notes.filter(Boolean).join(" "));
    canvas.setAttribute("aria-label", `Chart over time of ${series.labels.join(", ") || "no rows"}`);
  }

  function fill(menu, indexes, other) {
    menu.replaceChildren(...indexes.map((value) => element("option", { value }, columns[value]?.name ?? other)));
  }

  for (const [name, menu] of Object.entries(menus)) {
    menu.addEventListener("change", () => {
      chosen[name] = Number(menu.value);
      draw();
    });
  }
  // Nothing is drawn while the chart is hidden. This catches up when it shows.
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(canvas);

  return {
    recolour: plot.recolour,
    /** Returns whether the result can be charted. */
    start(result) {
      columns = result.columns;
      offered = candidates(result);
      [chosen, rows, history, drawn] = [{}, [], [], null];
      plot.clear();
      if (!offered) return false;
      fill(menus.time, offered.times, "Arrival");
      fill(menus.value, [ALL, ...offered.values], "All numbers");
      fill(menus.key, [NONE, ...offered.labels, ...offered.integers], "Nothing");
      return true;
    },
    show(latest) {
      rows = latest;
      if (offered?.times.includes(ARRIVAL)) {
        history.push({ seconds: Date.now() / 1000, rows: rows.slice(0, HISTORY_ROWS) });
        if (history.length > HISTORY_SNAPSHOTS) history.shift();
      }
      draw();
    },
  };
}
