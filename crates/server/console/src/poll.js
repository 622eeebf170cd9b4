// Repeats a request while the page is visible, one at a time.

/** Calls `step` every `intervalMs` while `isWanted()`. Returns a function that brings the next call forward. */
export function poll(step, intervalMs, isWanted = () => true) {
  let timer = null;
  let busy = false;
  let overdue = false;

  async function now() {
    clearTimeout(timer);
    overdue = busy;
    if (busy || document.hidden || !isWanted()) return;
    busy = true;
    try {
      await step();
    } finally {
      busy = false;
      timer = setTimeout(now, overdue ? 0 : intervalMs);
    }
  }

  document.addEventListener("visibilitychange", now);
  return now;
}
