// The page: its views, and the keys and drops that work everywhere.

import { api } from "./api.js";
import { captureView, openFiles } from "./capture-view.js";
import { fill, h } from "./dom.js";
import { flowsView } from "./flows.js";
import { sum } from "./format.js";
import { hostView } from "./host.js";
import { hostsView } from "./hosts.js";
import { incidentView } from "./incident.js";
import { incidentsView } from "./incidents.js";
import { liveView } from "./live.js";
import { modelView } from "./model.js";
import { closePanel } from "./panel.js";
import { currentRoute, href } from "./route.js";
import { watchStatus } from "./status.js";
import { addTools } from "./tools.js";
import { tuningView } from "./tuning.js";
import { loading } from "./widgets.js";

// Each tab has a view, and perhaps another for one item, as in #/hosts/10.0.0.5.
const TABS = new Map([
  ["live", [liveView]],
  ["incidents", [incidentsView, incidentView]],
  ["hosts", [hostsView, hostView]],
  ["flows", [flowsView]],
  ["capture", [captureView]],
  ["tuning", [tuningView]],
  ["model", [modelView]],
]);
const [main, tabs] = ["main", "tabs"].map((id) => document.getElementById(id));
let current;

function showView({ oldURL } = {}) {
  const route = currentRoute();
  const [name, item] = route.parts;
  if (!TABS.has(name)) return void chooseView();
  const [list, single] = TABS.get(name);
  markTab(name, oldURL);
  current?.stop?.();
  closePanel();
  current = item && single ? single : list;
  fill(main, current.element).scrollTop = 0;
  document.title = `${[current.title, current === single && item].filter(Boolean).join(" ")} · oddflow`;
  current.start?.(route);
}

/** The tab that was left leads back to where it was, filters included. */
function markTab(name, oldURL) {
  for (const tab of tabs.children) {
    const chosen = tab.dataset.name === name;
    if (chosen) tab.href = href(name);
    else if (tab.ariaCurrent && oldURL) tab.href = new URL(oldURL).hash;
    tab.ariaCurrent = chosen ? "page" : null;
  }
}

/** A gateway with no live traffic is there to look into captures. */
async function chooseView() {
  const live = await Promise.all([api("taps"), api("recent")]).then(
    ([taps, { series }]) => taps.length || sum(series.flows),
    () => false,
  );
  if (!TABS.has(currentRoute().parts[0])) location.replace(href(live ? "live" : "capture"));
}

function onkeydown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  if (event.key === "Escape") return closePanel();
  if (event.target.matches("select, input:not([type=range], [type=checkbox])")) return;
  if (event.key === "/") {
    event.preventDefault();
    main.querySelector("input[type=search]")?.focus();
  }
  if (/^[1-9]$/.test(event.key)) tabs.children[event.key - 1]?.click();
}

function ondrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") openFiles([...event.dataTransfer.files]);
}

const tab = ([name, [{ title }]], at) =>
  h("a", { href: href(name), "data-name": name, "aria-keyshortcuts": at + 1 }, title);

fill(tabs, [...TABS].map(tab));
fill(main, loading());
addTools();
watchStatus();
addEventListener("hashchange", showView);
addEventListener("keydown", onkeydown);
for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, ondrag);
showView();
