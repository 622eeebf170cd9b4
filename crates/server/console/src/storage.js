// What the browser keeps between visits. It may refuse to keep anything, and the console works all the same.

export function recall(name) {
  try {
    return localStorage.getItem(`tailrace.${name}`);
  } catch {
    return null;
  }
}

/** A value of null forgets. */
export function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(`tailrace.${name}`);
    else localStorage.setItem(`tailrace.${name}`, value);
  } catch {
    // Storage is full or forbidden.
  }
}
