// The flows of dropped files, which are filtered and sorted in the page.

import { capture, fileFinder } from "./capture.js";
import { csvOf } from "./csv.js";
import { download, fill, h } from "./dom.js";
import { filterBar } from "./filters.js";
import { openFlow } from "./flow.js";
import { count, plural } from "./format.js";
import { FILTERS, sorted } from "./query.js";
import { href, keepQuery } from "./route.js";
import { flowTable } from "./table.js";
import { explainUpload } from "./upload.js";
import { action, empty, loading } from "./widgets.js";

const RANKING_SHARE = 0.05; // of the time of an upload, however many flows there are to sort

export const captureScope = {
  offline: true,
  host: (ip) => href("capture/flows", { ip }),
  incident: (id) => href(id == null ? "capture" : `capture/incidents/${id}`),
  flows: (filter) => href("capture/flows", filter),
  findFlows: async (filter) =>
    Object.entries(filter)
      .filter(([, value]) => value != null)
      .reduce((kept, [name, value]) => kept.filter(FILTERS[name](`${value}`)), knownFlows()),
};

/** A hunt gives only some of the flows, and scoring gives them all in the end. */
function knownFlows() {
  const heads = capture.flows.filter((flow) => !flow.window);
  return heads.length > capture.hunt.flows.length ? heads : capture.hunt.flows;
}

let order = { by: "score", descending: true };
let [ranked, shown] = [[], []];
let rankedFrom;
let rankAt = 0;

const tally = h("span.muted.tally", { role: "status" });
const filters = filterBar((query) => {
  keepQuery(query);
  showRanked(true);
});
const table = flowTable({
  id: "capture",
  label: "Flows of the capture",
  onOpen: openCaptureFlow,
  onSort,
});

export const captureFlows = {
  element: h(
    ".card.grow",
    filters.element,
    table.element,
    h(".pager.row.spread", tally, action("button", "Export CSV", exportFlows)),
  ),
  restore(query) {
    filters.restore(query);
    rankAt = 0;
  },
  show() {
    const { flows, upload } = capture;
    const started = performance.now();
    if (flows !== rankedFrom) [rankedFrom, ranked] = [flows, []];
    else if (upload && started < rankAt) return;
    const arrived = flows.slice(ranked.length);
    filters.learn(arrived, !ranked.length);
    if (arrived.length) ranked = sorted(ranked.concat(arrived), order);
    showRanked();
    rankAt = started + (performance.now() - started) / RANKING_SHARE;
  },
};

function showRanked(fromTop) {
  shown = filters.apply(ranked);
  const all = plural(ranked.length, "row");
  fill(tally, shown.length < ranked.length ? `${count(shown.length)} of ${all}` : all);
  if (fromTop) table.element.scrollTop = 0;
  let nothing = empty("No flow matches", "Loosen the filters to see more.");
  if (!ranked.length)
    nothing = capture.upload
      ? loading("Scoring")
      : empty("No flows", "Nothing was read that makes a flow.");
  table.markSort(order);
  table.show(shown, nothing);
}

function onSort(by) {
  const largestFirst = ["score", "sent", "received"].includes(by);
  order = { by, descending: by === order.by ? !order.descending : largestFirst };
  ranked = sorted(ranked, order);
  showRanked(true);
}

/** An incident's example is looked up among the scored flows, which know where their packets are. */
export function openCaptureFlow(flow) {
  const { files, flows } = capture;
  const same = (other) => ["timestamp", "community_id"].every((name) => other[name] === flow[name]);
  const scored = flow.reach ? flow : (flows.find(same) ?? flow);
  // Its Wireshark filter must leave out later flows between the same ports too.
  const last = flows.findLast(({ community_id }) => community_id === flow.community_id);
  const explain = (signal) => explainUpload(files, scored, last.reach, signal);
  openFlow(captureScope, scored, scored.reach && explain);
}

function exportFlows() {
  const stem = capture.chosen[0].name.replace(
    /(\.(pcap|pcapng|cap|log|json|gz|zst|bz2|xz))+$/i,
    "",
  );
  download(`${stem}-flows.csv`, csvOf(shown, fileFinder(capture)));
}
