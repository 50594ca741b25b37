// The top bar's buttons for light or dark, and for signing out.

import { hasToken, signOut } from "./api.js";
import { h } from "./dom.js";
import { iconButton } from "./widgets.js";

const THEME = "oddflow-theme";

export function addTools() {
  const { dataset } = document.documentElement;
  dataset.theme = localStorage.getItem(THEME) ?? "";

  function toggle() {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const wanted = (dataset.theme || system) === "dark" ? "light" : "dark";
    dataset.theme = wanted === system ? "" : wanted;
    localStorage.setItem(THEME, dataset.theme);
  }

  const leave = h("button.quiet", { hidden: !hasToken(), onclick: signOut }, "Sign out");
  addEventListener("signedin", () => (leave.hidden = false));
  document.getElementById("tools").append(leave, iconButton("theme", "Light or dark", toggle));
}
