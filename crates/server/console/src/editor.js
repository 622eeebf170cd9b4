// The SQL editor. It keeps its text between visits, and marks the error that a check or a run finds.

import { closeBrackets, closeBracketsKeymap, closeCompletion } from "@codemirror/autocomplete";
import { defaultKeymap, history, historyKeymap } from "@codemirror/commands";
import { bracketMatching, HighlightStyle, syntaxHighlighting } from "@codemirror/language";
import { lintKeymap, setDiagnostics } from "@codemirror/lint";
import { EditorView, keymap, lineNumbers, placeholder } from "@codemirror/view";
import { tags } from "@lezer/highlight";
import { completion } from "./completion.js";
import { dialect } from "./dialect.js";
import { setText } from "./dom.js";
import * as server from "./server.js";
import { recall, remember } from "./storage.js";

// The browser keeps no draft that may spell out a password, a key, a header, or a URL with a user or a query.
const MAY_HOLD_SECRET = /password|secret|token|jaas|user-info|(access|api|private).?key|headers\.|:\/\/[^\s']*[@?]/i;
const CHECK_DELAY_MS = 500;

const colours = HighlightStyle.define([
  { tag: tags.keyword, color: "var(--keyword)" },
  { tag: tags.typeName, color: "var(--accent)" },
  { tag: tags.string, color: "var(--string)" },
  { tag: tags.special(tags.string), color: "var(--text)" },
  { tag: [tags.number, tags.bool, tags.null], color: "var(--number)" },
  { tag: [tags.lineComment, tags.blockComment], color: "var(--muted)" },
]);

/** Returns the range of an error in `sql`. The server counts characters, and JavaScript counts UTF-16 units. */
function locate({ line, column, length }, sql) {
  const advance = (at, characters) => {
    for (; characters > 0 && at < sql.length; characters--) at += sql.codePointAt(at) > 0xffff ? 2 : 1;
    return at;
  };
  const lineStart = sql.split("\n", line - 1).reduce((units, text) => units + text.length + 1, 0);
  const from = advance(Math.min(lineStart, sql.length), (column ?? 1) - 1);
  return { from, to: advance(from, length ?? 1) };
}

/** `problem` is where the marked error is spelled out, and `relations` gives the catalog as it is now. */
export function createEditor(parent, problem, relations) {
  let timer = null;
  // The answer to a check is stale once this counter has changed.
  let generation = 0;
  // The text on which a run failed. A check finds less than a run does, and must not clear that mark.
  let failedDoc = null;

  const view = new EditorView({
    parent,
    doc: recall("draft") ?? "",
    extensions: [
      dialect.language,
      syntaxHighlighting(colours),
      lineNumbers(),
      history(),
      bracketMatching(),
      closeBrackets(),
      completion(relations),
      placeholder("SELECT …"),
      // The page runs the script on Mod-Enter. Tab is left unbound, so that it leaves the editor.
      keymap.of([{ key: "Mod-Enter", run: (view) => closeCompletion(view) || true }]),
      keymap.of([...closeBracketsKeymap, ...defaultKeymap, ...historyKeymap, ...lintKeymap]),
      EditorView.contentAttributes.of({ "aria-label": "SQL" }),
      EditorView.updateListener.of(({ docChanged }) => docChanged && checkSoon()),
    ],
  });
  const save = () => {
    const text = view.state.doc.toString();
    remember("draft", MAY_HOLD_SECRET.test(text) ? null : text);
  };
  const whole = () => ({ doc: view.state.doc, start: 0, sql: view.state.doc.toString() });
  addEventListener("pagehide", save);

  function cancelCheck() {
    clearTimeout(timer);
    generation++;
  }

  function checkSoon() {
    cancelCheck();
    timer = setTimeout(async () => {
      save();
      const [asked, script] = [generation, whole()];
      const error = script.sql.trim() ? await server.check(script.sql).catch(() => null) : null;
      if (asked === generation) mark(error, script);
    }, CHECK_DELAY_MS);
  }

  /** Marks an error of `script`, unless the text has changed since. Null clears the mark. */
  function mark(error, script) {
    if (script.doc !== view.state.doc) return;
    cancelCheck();
    const marks = [];
    let summary = error ? [error.message, ...(error.hints ?? [])].join(" — ") : "";
    if (error?.line) {
      const { from, to } = locate(error, script.sql);
      marks.push({ from: script.start + from, to: script.start + to, severity: "error", message: summary });
      summary = `Line ${script.doc.lineAt(script.start + from).number}: ${summary}`;
    }
    view.dispatch(setDiagnostics(view.state, marks));
    setText(problem, summary);
    problem.title = summary;
  }

  return {
    recheck: () => failedDoc !== view.state.doc && checkSoon(),
    markFailure(error, script) {
      failedDoc = script.doc;
      mark(error, script);
    },
    forgetFailure() {
      if (failedDoc === view.state.doc) mark(null, whole());
      failedDoc = null;
    },
    focus: () => view.focus(),
    /** Returns the selected text, or else all of it. */
    script() {
      const { from, to, empty } = view.state.selection.main;
      return empty ? whole() : { doc: view.state.doc, start: from, sql: view.state.sliceDoc(from, to) };
    },
    /** Replaces the text. Undo brings the old one back. */
    replace(sql) {
      view.dispatch({ changes: { from: 0, to: view.state.doc.length, insert: sql }, selection: { anchor: 0 } });
    },
  };
}
