// The hosts view, and the table of hosts that a capture has too.

import { api } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, dateTime, size } from "./format.js";
import { hostLink, tapScope } from "./links.js";
import { poller, shownIn } from "./poll.js";
import { scoreCell } from "./score.js";
import { searchForm, searching } from "./search.js";
import { empty, loading, plainTable, searchBox, select } from "./widgets.js";

const PAGE = 100;
export const HOSTS_INTERVAL_MS = 15_000; // each reading goes through a day of flows

export const hostTable = (scope, hosts) =>
  plainTable(
    ["Risk", "Host", "Name", "Incidents", "Flows", "Sent", "Received"],
    hosts.map((host) => [
      host.incidents ? scoreCell({ score: host.risk, anomalous: host.alerts > 0 }) : "–",
      hostLink(scope, host.ip),
      host.name,
      count(host.incidents),
      count(host.flows),
      size(host.bytes_sent),
      size(host.bytes_received),
    ]),
  );

export const periodChoice = (attributes) =>
  select({ name: "hours", "aria-label": "Traffic of", ...attributes }, [
    [1, "1 hour"],
    ["", "24 hours"],
    [168, "7 days"],
    [720, "30 days"],
  ]);

export const periodText = ({ since, sampled }) =>
  sampled
    ? "Traffic of the latest flows only"
    : since && `Traffic since ${dateTime(since).slice(0, 16)} UTC`;

const period = h("span.muted.push");
const search = searchForm(
  PAGE,
  () => updates.refresh(),
  searchBox("input.wide", "Address, subnet or name", { name: "q" }),
  period,
  periodChoice(),
);
const list = h(".scrolls.grow", loading());

const updates = poller(
  (signal) => api("hosts", { query: search.query(), signal }),
  show,
  shownIn(list),
  HOSTS_INTERVAL_MS,
);

export const hostsView = {
  title: "Hosts",
  element: h(".view.full", h("h1", "Hosts"), h(".card.grow", search.form, list, search.pager)),
  ...searching(search, updates),
};

function show({ hosts, total, ...about }) {
  redraw(period, about, periodText);
  redraw(list, [hosts, search.isFiltered()], () => {
    if (hosts.length) return hostTable(tapScope, hosts);
    return search.isFiltered()
      ? empty("No host matches", "Try a whole address, a subnet, or a part of a name.")
      : empty("No hosts yet", "The hosts that a tap sees show here, the riskiest first.");
  });
  search.showPage(hosts.length, total);
}
