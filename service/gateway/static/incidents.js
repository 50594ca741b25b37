// The incidents view: search, filter and page through the history.

import { api } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, DETECTOR_OPTIONS } from "./format.js";
import { incidentList, SEVERITIES } from "./incident.js";
import { poller, shownIn } from "./poll.js";
import { action, empty, loading, searchBox, select, toolbar } from "./widgets.js";

const PAGE = 50;
const TYPING_MS = 200;

let offset = 0;
let typing;

const choice = (name, label, options) =>
  select({ name, "aria-label": label }, [["", `Any ${label.toLowerCase()}`], ...options]);

const form = toolbar(
  oninput,
  searchBox("input.wide", "Search incidents", { name: "q" }),
  searchBox("input", "Address or subnet", { name: "ip" }),
  searchBox("input.narrow", "Destination port", { name: "port", placeholder: "Port" }),
  choice(
    "severity",
    "Severity",
    Object.entries(SEVERITIES).map(([value, [text]]) => [value, text]),
  ),
  choice("detector", "Detector", DETECTOR_OPTIONS),
  choice("verdict", "Mark", [
    ["none", "Not marked"],
    ["confirmed", "Confirmed"],
    ["normal", "Normal"],
  ]),
  choice("since", "Time", [
    ["1h", "Last hour"],
    ["24h", "Last day"],
    ["7d", "Last week"],
  ]),
  h(
    "label.check",
    h("input", { type: "checkbox", name: "alerted", value: "true" }),
    "Alerted only",
  ),
);
const order = select({ "aria-label": "Order", oninput }, [
  ["newest", "Newest first"],
  ["severity", "Most severe first"],
]);
const list = h(".scrolls.grow", loading());
const pager = h(".pager.row");

const filters = () =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));

const updates = poller(
  (signal) =>
    api("alerts", { query: { ...filters(), order: order.value, limit: PAGE, offset }, signal }),
  show,
  (error) => {
    shownIn(list)(error);
    redraw(pager, null, () => null);
  },
);

export const incidentsView = {
  title: "Incidents",
  element: h(
    ".view.full",
    h(".heading", h("h1.title", "Incidents"), order),
    h(".card.grow", form, list, pager),
  ),
  ...updates,
};

function oninput() {
  clearTimeout(typing);
  typing = setTimeout(() => turnTo(0), TYPING_MS);
}

function turnTo(first) {
  offset = first;
  list.scrollTop = 0;
  return updates.refresh();
}

function show({ alerts, total }) {
  if (offset && !alerts.length) return turnTo(0);
  const filtered = Object.values(filters()).some(Boolean);
  redraw(list, [alerts, filtered], () => {
    if (alerts.length) return incidentList(alerts, updates.refresh);
    return filtered
      ? empty("No incident matches", "Loosen the filters to see more.")
      : empty(
          "No incidents",
          "Odd flows from the tap are grouped into incidents, which show here.",
        );
  });
  const last = offset + alerts.length;
  redraw(
    pager,
    [offset, last, total],
    () =>
      total > 0 && [
        h("span.muted.grow", `${count(offset + 1)} to ${count(last)} of ${count(total)}`),
        action("button", "Previous", () => turnTo(offset - PAGE), { disabled: !offset }),
        action("button", "Next", () => turnTo(last), { disabled: last >= total }),
      ],
  );
}
