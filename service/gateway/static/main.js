// The page: its views, the state in the top bar, and the keys and drops that work everywhere.

import { api } from "./api.js";
import { captureView, loadCapture } from "./capture.js";
import { fill, h, redraw } from "./dom.js";
import { sentence, sum } from "./format.js";
import { incidentsView } from "./incidents.js";
import { stateBadge } from "./learning.js";
import { liveView } from "./live.js";
import { modelView } from "./model.js";
import { closePanel } from "./panel.js";
import { poller } from "./poll.js";
import { addTools } from "./tools.js";
import { tuningView } from "./tuning.js";
import { badge, loading } from "./widgets.js";

const VIEWS = new Map([
  ["#live", liveView],
  ["#incidents", incidentsView],
  ["#capture", captureView],
  ["#tuning", tuningView],
  ["#model", modelView],
]);
const [main, tabs, tools, outage] = ["main", "tabs", "tools", "outage"].map((id) =>
  document.getElementById(id),
);
const state = h("a.state", { href: "#model" });
let current;

function showView() {
  const view = VIEWS.get(location.hash);
  if (!view) return void chooseView();
  current?.stop?.();
  closePanel();
  current = view;
  fill(main, view.element);
  view.start?.();
  document.title = `${view.title} · oddflow`;
  for (const tab of tabs.children) tab.ariaCurrent = tab.hash === location.hash ? "page" : null;
}

/** A gateway with no live traffic is there to score captures. */
async function chooseView() {
  const live = await Promise.all([api("taps"), api("recent")]).then(
    ([taps, { series }]) => taps.length || sum(series.flows),
    () => false,
  );
  if (!VIEWS.has(location.hash)) location.replace(live ? "#live" : "#capture");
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
  if (event.type === "drop" && event.dataTransfer.files.length) {
    location.hash = "#capture";
    loadCapture([...event.dataTransfer.files]);
  }
}

function showState(model, error) {
  outage.hidden = !error;
  redraw(outage, error?.message ?? "", (text) => text && `${sentence(text)} Trying again.`);
  const lacking = () => (model ? badge("Standing by") : badge("Not ready", "bad"));
  redraw(state, model, () => (model?.learning ? stateBadge(model.learning) : lacking()));
}

fill(
  tabs,
  [...VIEWS].map(([href, { title }], at) => h("a", { href, "aria-keyshortcuts": at + 1 }, title)),
);
fill(main, loading());
tools.prepend(state);
addTools();
addEventListener("hashchange", showView);
addEventListener("keydown", onkeydown);
for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, ondrag);
poller(
  (signal) => api("model", { signal }),
  showState,
  (error) => showState(null, error),
).start();
showView();
