// Draws series on a canvas, with a legend whose entries hide and show them.

import uPlot from "uplot";
import { element, onClick, patch } from "./dom.js";
import { measure } from "./format.js";

const FONT = "11px system-ui, sans-serif";
const DIGIT_PIXELS = 7;
const MAX_DOTS = 40;
const DAY_SECONDS = 86400;

const utc = (seconds) => new Date(Math.round(seconds * 1000)).toISOString().replace("T", " ").replace(/(\.000)?Z/, "");

function timeLabels(_plot, ticks, _axis, _space, stepSeconds) {
  const parts = ticks.map((seconds) => utc(seconds).split(" "));
  return parts.map(([day, clock], index) => {
    if (stepSeconds >= DAY_SECONDS) return day;
    const time = stepSeconds >= 60 ? clock.slice(0, 5) : clock;
    return day === parts[index - 1]?.[0] ? time : `${time}\n${day}`;
  });
}

export function createPlot(parent, legend) {
  const hidden = new Set();
  let plot = null;
  let labels = [];
  let stepped = false;

  const size = () => ({ width: parent.clientWidth, height: parent.clientHeight });

  /** Looks up a CSS variable, since a canvas cannot use one. */
  function colour(name) {
    parent.style.color = `var(--${name})`;
    return getComputedStyle(parent).color;
  }

  function options() {
    const axis = { font: FONT, stroke: colour("muted"), ticks: { show: false } };
    const widest = (_plot, texts) => 16 + DIGIT_PIXELS * Math.max(2, ...(texts ?? []).map((text) => text.length));
    const grid = { stroke: colour("line"), width: 1 };
    const series = labels.map((label, index) => {
      const stroke = colour(`series-${index}`);
      const points = { show: ({ data }) => data[0].length <= MAX_DOTS, size: 5, fill: stroke };
      const paths = stepped ? uPlot.paths.stepped({ align: 1 }) : uPlot.paths.linear();
      return { stroke, points, paths, width: 1.75, show: !hidden.has(label) };
    });
    return {
      ...size(),
      padding: [12, 32, 0, 0],
      tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), "Etc/UTC"),
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false } },
      scales: { x: { range: (_plot, first, last) => (first < last ? [first, last] : [first - 1, first + 1]) } },
      axes: [
        { ...axis, grid: { show: false }, space: 90, size: 42, values: timeLabels },
        { ...axis, grid, size: widest, values: (_plot, ticks) => ticks.map(measure) },
      ],
      series: [{}, ...series],
      hooks: { setCursor: [drawLegend] },
    };
  }

  /** Gives each series' value under the pointer, or else its latest. */
  function drawLegend() {
    if (!plot) return;
    const [times, ...lines] = plot.data;
    const position = plot.cursor.idx ?? null;
    const entries = labels.map((label, index) => {
      const value = position === null ? lines[index].findLast((each) => each !== undefined) : lines[index][position];
      return element(
        "button",
        { class: "quiet", "data-index": index, "aria-pressed": String(!hidden.has(label)), title: label },
        element("i", { style: `background: var(--series-${index})` }),
        element("span", {}, label),
        element("b", {}, measure(value)),
      );
    });
    patch(legend, [...entries, position in times && element("time", {}, utc(times[position]))]);
  }

  function rebuild(data) {
    plot?.destroy();
    plot = labels.length > 0 ? new uPlot(options(), data, parent) : null;
    if (!plot) legend.replaceChildren();
    drawLegend();
  }

  onClick(legend, "button", ({ dataset }) => {
    const label = labels[dataset.index];
    if (!hidden.delete(label)) hidden.add(label);
    rebuild(plot.data);
  });
  new ResizeObserver(() => parent.clientWidth > 0 && plot?.setSize(size())).observe(parent);

  return {
    /** Draws the series. With `holds`, each value is drawn as a step that lasts until the next. */
    show(series, holds) {
      const same = plot && holds === stepped && JSON.stringify(series.labels) === JSON.stringify(labels);
      [labels, stepped] = [series.labels, holds];
      if (!same) return rebuild(series.data);
      plot.setData(series.data);
      drawLegend();
    },
    clear() {
      labels = [];
      hidden.clear();
      rebuild();
    },
    recolour: () => plot && rebuild(plot.data),
  };
}
