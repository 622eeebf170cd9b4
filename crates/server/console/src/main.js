// Joins the console's parts to each other, to the page's buttons and to its keys.

import "./console.css";
import { createCatalog } from "./catalog.js";
import { byId, onClick, setText } from "./dom.js";
import { createEditor } from "./editor.js";
import { EXAMPLE } from "./example.js";
import { showNodes } from "./nodes.js";
import { poll } from "./poll.js";
import { createQueries } from "./queries.js";
import { createRunner } from "./runner.js";
import * as server from "./server.js";
import { showSharing } from "./sharing.js";
import { createTabs } from "./tabs.js";
import { createTheme } from "./theme.js";

const ACTIVITY_INTERVAL_MS = 1000;
// This poll sees what other clients create, and whether the server is there.
const CATALOG_INTERVAL_MS = 3000;

let relations = null;
let stopError = null;

const refreshCatalog = poll(loadCatalog, CATALOG_INTERVAL_MS);
const refreshActivity = poll(loadActivity, ACTIVITY_INTERVAL_MS, () => tabs.current() !== "sql");
const tabs = createTabs(byId("tabs"), () => {
  stopError = null;
  refreshActivity();
});
const editor = createEditor(byId("editor"), byId("problem"), () => relations ?? []);
const runner = createRunner(refreshCatalog);
const showCatalog = createCatalog(byId("catalog"), preview);
const showQueries = createQueries(byId("query-list"), stopJob);
createTheme(byId("theme"), runner.recolour);

async function loadCatalog() {
  const latest = await server.catalog().catch(() => relations);
  if (JSON.stringify(latest) === JSON.stringify(relations)) return;
  relations = latest;
  showCatalog(relations);
  byId("first-steps").hidden = relations.length > 0;
  editor.recheck();
}

async function loadActivity() {
  const panel = tabs.current();
  let error = stopError;
  try {
    const activity = await server.activity();
    showNodes(byId("nodes"), activity);
    if (panel === "queries") showQueries(activity);
    else showSharing(byId("arrangements"), activity);
  } catch (failure) {
    if (byId("offline").hidden) error = failure;
  }
  byId(`${panel}-error`).hidden = !error;
  setText(byId(`${panel}-error`), error?.message ?? "");
}

async function runEditor() {
  const script = editor.script();
  if (!script.sql.trim()) return;
  tabs.show("sql");
  editor.forgetFailure();
  const error = await runner.run(script.sql);
  if (error?.line) editor.markFailure(error, script);
}

function preview(sql) {
  tabs.show("sql");
  runner.run(sql, sql);
}

async function stopJob(id) {
  stopError = await server.run(`STOP JOB ${id}`).catch((error) => error);
  refreshActivity();
}

server.onReachable((reachable) => {
  byId("offline").hidden = reachable;
});
byId("run").addEventListener("click", runEditor);
byId("stop").addEventListener("click", runner.stop);
byId("show-keys").addEventListener("click", () => byId("keys").showModal());
onClick(document, ".example", () => {
  editor.replace(EXAMPLE);
  editor.focus();
  runEditor();
});
addEventListener("keydown", (event) => {
  const action = { Enter: runEditor, ".": runner.stop }[event.key];
  if (!action || !(event.ctrlKey || event.metaKey) || event.altKey || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  if (!event.repeat) action();
});
if (/Mac|iPhone|iPad/.test(navigator.platform)) {
  for (const key of document.querySelectorAll(".mod")) key.textContent = "⌘";
}

editor.focus();
refreshCatalog();
