// Requests to the server. One that fails throws a `Failure`, unless its caller aborted it.

const TIMEOUT_MS = 15_000;
const GONE = "the connection to the server was lost";

/** An error as the server describes it. `line`, `column` and `length` count characters, and may be missing. */
class Failure extends Error {
  constructor({ message, hints, sqlstate, line, column, length }) {
    super(message);
    Object.assign(this, { hints: hints ?? [], sqlstate, line, column, length });
  }
}

let reportReachable = () => {};

/** Tells `listener`, after each request, whether the server answered. */
export function onReachable(listener) {
  reportReachable = listener;
}

async function request(name, options) {
  // `fetch` refuses an address with a password in it, which a relative one would inherit from the page's.
  const address = new URL(`console/${name}`, location.origin + location.pathname);
  let response;
  try {
    response = await fetch(address, { cache: "no-store", ...options });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    reportReachable(false);
    throw new Failure({ message: "the server is not answering" });
  }
  reportReachable(true);
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Failure(refusal?.message ? refusal : { message: `the server answered with status ${response.status}` });
}

async function json(name, options) {
  return (await request(name, { signal: AbortSignal.timeout(TIMEOUT_MS), ...options })).json();
}

export const catalog = async () => (await json("catalog")).relations;
export const activity = () => json("activity");
export const check = async (sql) => (await json("check", { method: "POST", body: sql })).error;

/** Runs a script, and gives each event to the handler of its name. Aborting `signal` stops the script. */
export async function run(sql, handlers = {}, signal = undefined) {
  const response = await request("run", { method: "POST", body: sql, signal });
  let name = null;
  let inResult = false;
  for await (const line of lines(response.body)) {
    signal?.throwIfAborted();
    if (line.startsWith("event:")) name = line.slice("event:".length).trim();
    if (!line.startsWith("data:")) continue;
    const data = JSON.parse(line.slice("data:".length));
    if (name === "error") throw new Failure(data);
    if (name === "columns" || name === "done") inResult = name === "columns";
    handlers[name]?.(data);
  }
  // A result that was cut short must not pass for a whole one.
  if (inResult) throw new Failure({ message: GONE });
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch((error) => {
      throw error.name === "AbortError" ? error : new Failure({ message: GONE });
    });
    if (done) return;
    const parts = value.split("\n");
    parts[0] = unfinished + parts[0];
    unfinished = parts.pop();
    yield* parts;
  }
}
