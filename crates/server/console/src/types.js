// Reads a column's values by its SQL type. They all arrive as text or null.

export const isInteger = ({ type }) => /^(TINY|SMALL|BIG)?INT$/.test(type);
export const isNumber = (column) => isInteger(column) || /^(FLOAT|DOUBLE|DECIMAL)/.test(column.type);
export const isTime = ({ type }) => /^(TIMESTAMP|DATE)/.test(type);
export const isLabel = ({ type }) => type === "TEXT" || type === "BOOLEAN";

/** Returns a value as a number, or null for NULL, NaN and the infinities. */
export function toNumber(cell) {
  const number = cell === null ? NaN : Number(cell);
  return Number.isFinite(number) ? number : null;
}

const TIME = /^(\d{4}-\d\d-\d\d)(?: (\d\d:\d\d:\d\d)(\.\d+)?(?:([+-])(\d\d)(?::(\d\d))?(?::(\d\d))?)?)?$/;

/** Returns a time as seconds since 1970, or null. A time with no offset is taken as UTC. */
export function toSeconds(cell) {
  const parts = TIME.exec(cell ?? "");
  if (!parts) return null;
  const [, day, clock = "00:00:00", fraction = 0, sign, hours = 0, minutes = 0, seconds = 0] = parts;
  const offset = (sign === "-" ? -1 : 1) * (hours * 3600 + minutes * 60 + Number(seconds));
  return toNumber(Date.parse(`${day}T${clock}Z`) / 1000 + Number(fraction) - offset);
}
