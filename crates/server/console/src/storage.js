// Keeps values in the browser between visits. The browser may refuse to keep anything, and the console works all the same.

export function recall(name) {
  try {
    return localStorage.getItem(`tailrace.${name}`);
  } catch {
    return null;
  }
}

/** Stores a value, or removes it if it is null. */
export function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(`tailrace.${name}`);
    else localStorage.setItem(`tailrace.${name}`, value);
  } catch {
    // Storage is full or forbidden.
  }
}
