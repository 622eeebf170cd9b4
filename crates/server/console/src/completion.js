// Completes keywords, functions, and the catalog's names. Columns are those of the relations that the script names.

import { autocompletion, ifNotIn } from "@codemirror/autocomplete";
import { keywordCompletionSource } from "@codemirror/lang-sql";
import { dialect, FUNCTIONS, quoteIfNeeded, WINDOW_COLUMNS } from "./dialect.js";

const NAME = /"(?:[^"]|"")+"|[\p{L}\p{N}_]+/gu;
const QUALIFIER = new RegExp(`(${NAME.source})\\.$`, "u");
const PARTIAL_NAME = /[\p{L}\p{N}_]*$/u;
const MAX_NAME_CHARACTERS = 200;

const BUILT_IN = [
  ...FUNCTIONS.map((label) => ({ label, detail: "function", boost: -1 })),
  ...WINDOW_COLUMNS.map((label) => ({ label, detail: "of a window" })),
];

const unquote = (name) => (name.startsWith('"') ? name.slice(1, -1).replaceAll('""', '"') : name);
const fold = (name) => unquote(name).toLowerCase();
const option = (name, detail, boost) => ({ label: name, apply: quoteIfNeeded(name), detail, boost });

function columnOptions(relations) {
  const columns = new Map(relations.flatMap(({ columns }) => columns).map(({ name, type }) => [name, type]));
  return [...columns].map(([name, type]) => option(name, type, 2));
}

function completeNames(context, relations) {
  const { state, pos } = context;
  const from = context.matchBefore(PARTIAL_NAME).from;
  const qualifier = QUALIFIER.exec(state.sliceDoc(Math.max(0, from - MAX_NAME_CHARACTERS), from))?.[1];
  if (from === pos && !qualifier && !context.explicit) return null;
  if (/^\d/.test(qualifier ?? state.sliceDoc(from, pos))) return null;

  const byName = new Map(relations.map((relation) => [relation.name.toLowerCase(), relation]));
  const script = (state.doc.toString().match(NAME) ?? []).map(fold).filter((word) => word !== "as");
  const among = (names) => [...new Set(names)].flatMap((name) => byName.get(name) ?? []);
  const named = among(script);
  const result = (options) => ({ from, options, validFor: /^[\p{L}\p{N}_]*$/u });

  if (qualifier) {
    // An alias follows its relation's name. That of a subquery or a window may stand for any that is named.
    const alias = fold(qualifier);
    const meant = among(byName.has(alias) ? [alias] : script.filter((_, index) => script[index + 1] === alias));
    return result(columnOptions(meant.length > 0 ? meant : named));
  }
  const tables = relations.map(({ name, kind }) => option(name, kind, 1));
  return result([...columnOptions(named.length > 0 ? named : relations), ...tables, ...BUILT_IN]);
}

/** `relations` gives the catalog as it is now. */
export function completion(relations) {
  const prose = ["String", "QuotedIdentifier", "LineComment", "BlockComment"];
  const names = ifNotIn(prose, (context) => completeNames(context, relations()));
  return autocompletion({ override: [names, keywordCompletionSource(dialect, true)], icons: false });
}
