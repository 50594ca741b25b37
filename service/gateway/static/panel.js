// The panel at the side, which shows one flow.

import { fill, h } from "./dom.js";
import { iconButton } from "./widgets.js";

const panel = h("aside.panel", { hidden: true, tabindex: -1, "aria-label": "Details" });
document.getElementById("workspace").append(panel);

let showing = null;
let opener = null;

/** `draw(signal)` gives the content. The signal aborts when something else takes its place. */
export function openPanel(title, draw) {
  showing?.abort();
  showing = new AbortController();
  const inside = panel.contains(document.activeElement);
  if (!inside) opener = document.activeElement;
  const header = h("header", h("h2", title), iconButton("close", "Close", closePanel));
  fill(panel, header, h(".panel-body", draw(showing.signal)));
  panel.hidden = false;
  // Otherwise focus stays in the list, so that the arrow keys go on to the next one.
  if (inside) panel.focus();
}

export function closePanel() {
  if (panel.hidden) return;
  showing.abort();
  if (panel.contains(document.activeElement)) opener?.focus();
  panel.hidden = true;
  fill(panel);
}

export const section = (title, ...body) => h("section", h("h3", title), body);
