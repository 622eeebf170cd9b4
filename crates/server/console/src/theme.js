// Chooses the light or the dark theme. It follows the system, unless the user has toggled it.

import { recall, remember } from "./storage.js";

export function createTheme(toggle, onChange) {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const system = () => (prefersDark.matches ? "dark" : "light");
  let chosen = recall("theme");

  function apply() {
    const theme = chosen ?? system();
    document.documentElement.dataset.theme = theme;
    toggle.setAttribute("aria-pressed", theme === "dark");
    onChange();
  }

  toggle.addEventListener("click", () => {
    const other = (chosen ?? system()) === "dark" ? "light" : "dark";
    chosen = other === system() ? null : other;
    remember("theme", chosen);
    apply();
  });
  prefersDark.addEventListener("change", apply);
  apply();
}
