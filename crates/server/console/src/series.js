// Turns rows into series over time. A choice is `{time, value, key}`: each a column's index, or a constant below.

import { isInteger, isLabel, isNumber, isTime, toNumber, toSeconds } from "./types.js";

/** This choice of time is the moment at which each snapshot came. */
export const ARRIVAL = -1;
/** This choice of value is every numeric column. */
export const ALL = -1;
/** This choice of key does not split the rows into series. */
export const NONE = -1;
const MAX_SERIES = 8;

const indexes = (columns, test) => columns.flatMap((column, index) => (test(column) ? [index] : []));

/** Returns the choices that a result allows, with the best first, or null if it cannot be charted. */
export function candidates({ columns, updates }) {
  const rank = (index) => ["window_start", "window_end"].indexOf(columns[index].name.toLowerCase());
  const times = indexes(columns, isTime).sort((a, b) => rank(b) - rank(a));
  if (updates) times.push(ARRIVAL);
  const numbers = indexes(columns, isNumber);
  if (times.length === 0 || numbers.length === 0) return null;
  const isId = (index) => /(^|_)id$/i.test(columns[index].name);
  const integers = numbers.length > 1 ? indexes(columns, isInteger) : [];
  return {
    times,
    values: numbers.toSorted((a, b) => isId(a) - isId(b)),
    labels: indexes(columns, isLabel),
    integers,
    leadingInteger: integers[0] === numbers[0] ? integers[0] : NONE,
  };
}

/** Fills in what `chosen` leaves open. Rows that share a time need a key: text, or else a leading integer. */
export function complete(chosen, { times, values, labels, leadingInteger }, rows) {
  const time = chosen.time ?? times[0];
  const sharesTimes = new Set(rows.map((row) => row[time])).size < rows.length;
  const integerKey = sharesTimes && leadingInteger !== chosen.value ? leadingInteger : NONE;
  const hasFewValues = (index) => new Set(rows.map((row) => row[index])).size <= MAX_SERIES;
  const key = chosen.key ?? labels.find((index) => sharesTimes || hasFewValues(index)) ?? integerKey;
  return { time, key, value: chosen.value ?? (key === NONE ? ALL : values.find((index) => index !== key)) };
}

/** Returns pairs of a time in seconds and a row. `history` is the snapshots so far, each with its `seconds`. */
export function timedRows(time, rows, history) {
  if (time === ARRIVAL) return history.flatMap(({ seconds, rows }) => rows.map((row) => [seconds, row]));
  return rows.map((row) => [toSeconds(row[time]), row]).filter(([seconds]) => seconds !== null);
}

/**
 * Lays timed rows out for uPlot. Keys of `earlierKeys` that still have rows stay in, so that lines do not come and go.
 * `overlaps` says that some series had two rows at one time, of which it has the last.
 */
export function buildSeries(timed, columns, { value, key }, earlierKeys) {
  const every = indexes(columns, isNumber).filter((index) => index !== key);
  const wanted = value === ALL ? every : [value];
  const values = wanted.slice(0, MAX_SERIES);
  const keyOf = (row) => (key === NONE ? "" : row[key]);
  const present = new Set(timed.map(([, row]) => keyOf(row)));
  const preferred = new Set([...earlierKeys.filter((each) => present.has(each)), ...present]);
  const keys = [...preferred].slice(0, Math.floor(MAX_SERIES / values.length));

  const times = [...new Set(timed.map(([seconds]) => seconds))].sort((a, b) => a - b);
  const positions = new Map(times.map((seconds, position) => [seconds, position]));
  // uPlot draws a line across undefined, which stands for a missing row, and leaves a gap at null.
  const lines = new Map(keys.map((each) => [each, values.map(() => Array(times.length).fill(undefined))]));
  let overlaps = false;
  for (const [seconds, row] of timed) {
    const position = positions.get(seconds);
    lines.get(keyOf(row))?.forEach((line, index) => {
      overlaps ||= line[position] !== undefined;
      line[position] = toNumber(row[values[index]]);
    });
  }

  const label = (each, index) => {
    if (key === NONE) return columns[index].name;
    return values.length > 1 ? `${each ?? "NULL"} · ${columns[index].name}` : (each ?? "NULL");
  };
  const labels = keys.flatMap((each) => values.map((index) => label(each, index)));
  return { data: [times, ...[...lines.values()].flat()], labels, keys, overlaps, total: present.size * wanted.length };
}
