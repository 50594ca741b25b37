// The incidents view: search, filter and page through the history.

import { api } from "./api.js";
import { h, redraw } from "./dom.js";
import { DETECTOR_OPTIONS } from "./format.js";
import { incidentList, SEVERITIES } from "./incident-list.js";
import { tapScope } from "./links.js";
import { poller, shownIn } from "./poll.js";
import { searchForm, searching, timeBoxes } from "./search.js";
import { empty, loading, searchBox, select } from "./widgets.js";

const PAGE = 50;

const choice = (name, label, options) =>
  select({ name, "aria-label": label }, [["", `Any ${label.toLowerCase()}`], ...options]);

const search = searchForm(
  PAGE,
  () => updates.refresh(),
  searchBox("input.wide", "Search incidents", { name: "q", placeholder: "Words, domain or ID" }),
  searchBox("input", "Address or subnet", { name: "ip" }),
  searchBox("input.narrow", "Destination port", { name: "port", placeholder: "Port" }),
  timeBoxes(),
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
  h(
    "label.check",
    h("input", { type: "checkbox", name: "alerted", value: "true" }),
    "Alerted only",
  ),
  select({ name: "order", "aria-label": "Order" }, [
    ["", "Newest first"],
    ["severity", "Most severe first"],
  ]),
);
const list = h(".scrolls.grow", loading());

const updates = poller(
  (signal) => api("alerts", { query: search.query(), signal }),
  show,
  (error) => {
    shownIn(list)(error);
    search.showPage(0, 0);
  },
);

export const incidentsView = {
  title: "Incidents",
  element: h(".view.full", h("h1", "Incidents"), h(".card.grow", search.form, list, search.pager)),
  ...searching(search, updates),
};

function show({ alerts, total }) {
  const filtered = search.isFiltered();
  redraw(list, [alerts, filtered], () => {
    if (alerts.length) return incidentList(tapScope, alerts);
    return filtered
      ? empty("No incident matches", "Loosen the filters to see more.")
      : empty("No incidents", "What a host does that is not usual for it shows here.");
  });
  search.showPage(alerts.length, total);
}
