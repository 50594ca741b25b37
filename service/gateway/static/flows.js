// The flows view: search the flow log, and export the result.

import { api } from "./api.js";
import { csvOf } from "./csv.js";
import { download, h } from "./dom.js";
import { openFlow } from "./flow.js";
import { count } from "./format.js";
import { tapScope } from "./links.js";
import { poller } from "./poll.js";
import { searchForm, searching, timeBoxes } from "./search.js";
import { flowTable } from "./table.js";
import { action, empty, loading, note, searchBox, toast } from "./widgets.js";

const PAGE = 500;
const MAX_EXPORTED = 100_000; // the gateway's limit

const search = searchForm(
  PAGE,
  () => updates.refresh(),
  searchBox("input", "Address or subnet", { name: "ip" }),
  searchBox("input", "Other end", { name: "peer" }),
  searchBox("input.wide", "Domain", { name: "name" }),
  searchBox("input.narrow", "Port", { name: "port" }),
  timeBoxes(),
);
const table = flowTable({
  id: "log",
  label: "Flows of the log",
  onOpen: (flow) => openFlow(tapScope, flow),
});

// Rows that move cannot be read, so this searches only when it is asked to.
const updates = poller(
  (signal) => api("flows", { query: search.query(), signal }),
  ({ flows, total }) => {
    const nothing = search.isFiltered()
      ? empty("No flow matches", "Loosen the filters to see more.")
      : empty("No flows yet", "Each flow of a tap shows here within ten seconds.");
    table.show(flows, nothing);
    search.showPage(flows.length, total);
  },
  (error) => {
    table.show([], note("bad", error.message));
    search.showPage(0, 0);
  },
  null,
);

export const flowsView = {
  title: "Flows",
  element: h(
    ".view.full",
    h(
      ".heading",
      h("h1.title", "Flows"),
      action("button", "Refresh", updates.refresh),
      action("button", "Export CSV", exportFlows),
    ),
    h(".card.grow", search.form, table.element, search.pager),
  ),
  ...searching(search, updates, () => table.show([], loading("Searching"))),
};

async function exportFlows() {
  const query = { ...search.query(), limit: MAX_EXPORTED, offset: 0 };
  const { flows, total } = await api("flows", { query });
  download("flows.csv", csvOf(flows));
  if (total > flows.length)
    toast(`Only the latest ${count(flows.length)} of ${count(total)} flows were exported.`, "bad");
}
