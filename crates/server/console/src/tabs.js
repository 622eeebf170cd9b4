// A list of tabs with one tab stop. The arrow keys, Home and End move within it.

import { byId, onClick } from "./dom.js";

/** Tabs are named by the ids of their panels. */
export function createTabs(list, onChange) {
  const tabs = [...list.querySelectorAll("[role=tab]")];
  const panelOf = (tab) => tab.getAttribute("aria-controls");
  let current = panelOf(tabs[0]);

  function show(panel) {
    current = panel;
    for (const tab of tabs) {
      const selected = panelOf(tab) === panel;
      tab.setAttribute("aria-selected", selected);
      tab.tabIndex = selected ? 0 : -1;
      byId(panelOf(tab)).hidden = !selected;
    }
    onChange();
  }

  onClick(list, "[role=tab]", (tab) => show(panelOf(tab)));
  list.addEventListener("keydown", (event) => {
    const index = tabs.indexOf(event.target);
    const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    const tab = tabs.at(next % tabs.length);
    tab.focus();
    show(panelOf(tab));
  });
  return { show, current: () => current };
}
