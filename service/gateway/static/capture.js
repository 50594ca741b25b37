// The capture view: drop files, and get their flows ranked.

import { csvOf } from "./csv.js";
import { download, fill, h, redraw } from "./dom.js";
import { filterBar } from "./filters.js";
import { openFlow } from "./flow.js";
import { count, plural, size, sum } from "./format.js";
import { closePanel } from "./panel.js";
import { sorted } from "./query.js";
import { flowTable } from "./table.js";
import { explainUpload, scoreFiles } from "./upload.js";
import { action, empty, icon, loading, note } from "./widgets.js";

const MOST_FLOWS = 1_000_000; // a browser's tab has room for little more
const TOO_MANY = `Stopped at ${count(MOST_FLOWS)} flows, the most that this page holds. For more, use oddflow score.`;
const RANKING_SHARE = 0.05; // of the time of an upload, however many flows there are to sort
const BY_SCORE = { by: "score", descending: true };

/** What is loaded, which the tuning view reads too. */
export let capture = null;
let order = BY_SCORE;
let shown = [];

const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: pick });
const heading = h(".heading");
const progress = h(".progress");
const notes = h(".stack");
const tally = h("span.muted.push", { role: "status" });
const filters = filterBar(
  () => showFlows(true),
  tally,
  action("button", "Export CSV", exportFlows),
);
const table = flowTable({ id: "capture", label: "Flows of the capture", onOpen, onSort });
const results = h(
  ".view.full",
  { hidden: true },
  heading,
  progress,
  notes,
  h(".card.grow", filters.element, table.element),
);
const welcome = h(
  ".view.full",
  h(
    ".dropzone",
    icon("upload"),
    h("h1", "Drop a capture here"),
    h("p", "Its flows come back ranked, the oddest first, with reasons."),
    action("button.primary", "Choose files", () => picker.click()),
    h(
      "small",
      "pcap or pcapng; plain, gzip or zstd. Several files are read as one capture, in the order of their names. The gateway keeps nothing.",
    ),
  ),
);

export const captureView = { title: "Capture", element: h(".contents", welcome, results, picker) };

function pick() {
  if (picker.files.length) loadCapture([...picker.files]);
  picker.value = "";
}

export function loadCapture(files) {
  capture?.upload?.abort();
  files.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const upload = new AbortController();
  const name = files[0].name + (files.length > 1 ? ` and ${count(files.length - 1)} more` : "");
  const bytes = sum(files.map((file) => file.size));
  capture = { name, files, bytes, upload, flows: [], sent: 0 };
  order = BY_SCORE;
  filters.reset();
  closePanel();
  welcome.hidden = true;
  results.hidden = false;
  showStatus();
  showFlows(true);
  receive(capture);
}

async function receive(mine) {
  const { signal } = mine.upload;
  const arrived = [];
  let rankAt = 0;

  function rank() {
    const started = performance.now();
    mine.flows = sorted(mine.flows.concat(arrived.splice(0)), order);
    showFlows();
    rankAt = started + (performance.now() - started) / RANKING_SHARE;
  }

  try {
    for await (const { flows, summary, reach } of scoreFiles(mine.files, signal, showStatus)) {
      signal.throwIfAborted();
      const kept = flows.slice(0, MOST_FLOWS - mine.flows.length - arrived.length);
      for (const flow of kept) arrived.push(Object.assign(flow, { reach }));
      Object.assign(mine, { summary, sent: reach.bytes });
      filters.learn(kept, summary.anomalous !== null);
      if (kept.length < flows.length) throw new Error(TOO_MANY);
      showStatus();
      if (performance.now() >= rankAt) rank();
    }
  } catch (error) {
    mine.cancelled = signal.aborted;
    mine.fault = !mine.cancelled && error.message;
  }
  mine.upload = null;
  if (mine !== capture) return;
  showStatus();
  rank();
}

function showStatus(waitingFor) {
  const { name, bytes, sent, summary, upload, fault, cancelled } = capture;
  const figures = summary && [
    plural(summary.packets, "packet"),
    plural(summary.flows, "flow"),
    summary.windows > 0 && plural(summary.windows, "later window"),
  ];
  const about = [size(bytes), ...(figures ?? [])].filter(Boolean).join(" · ");
  const odd = summary?.anomalous;
  redraw(heading, [name, about, odd, !upload], () => [
    h(
      ".title",
      h("h1", name),
      h("p.muted", about, odd != null && [" · ", h(odd ? "b.odd" : "b", `${count(odd)} odd`)]),
    ),
    upload
      ? action("button", "Cancel", () => capture.upload.abort())
      : action("button", "Score again", () => loadCapture(capture.files)),
    action("button", "Open other files", () => picker.click()),
  ]);
  const open = summary && summary.opened_flows - summary.flows;
  const meter = h("progress", { value: sent, max: bytes || 1, "aria-label": "Read so far" });
  const state = waitingFor
    ? `Trying again: ${waitingFor}`
    : `${size(sent)} of ${size(bytes)} read${open ? `; ${plural(open, "flow")} still to be scored` : ""}`;
  fill(progress, upload && [meter, h("small", state)]);
  const skipped = Object.entries(summary?.skipped ?? {}).map(([why, n]) => `${why} ${count(n)}`);
  redraw(notes, [fault, cancelled, summary?.notes, skipped], () => [
    fault && note("bad", fault),
    cancelled && note("warn", "Cancelled. These are only the flows that were scored until then."),
    summary?.notes.map((text) => note("info", withCommands(text))),
    skipped.length > 0 && note("info", `Packets that joined no flow: ${skipped.join(", ")}`),
  ]);
}

/** The gateway's notes put commands between backticks. */
const withCommands = (text) =>
  text.split(/`((?:oddflow |--)[^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

function showFlows(fromTop) {
  const { flows, upload } = capture;
  shown = filters.apply(flows);
  const all = plural(flows.length, "row");
  fill(tally, shown.length < flows.length ? `${count(shown.length)} of ${all}` : all);
  if (fromTop) table.element.scrollTop = 0;
  let nothing = empty("No flow matches", "Loosen the filters to see more.");
  if (!flows.length)
    nothing = upload
      ? loading("Scoring")
      : empty("No flows", "Nothing was read that makes a flow.");
  table.markSort(order);
  table.show(shown, nothing);
}

function onSort(by) {
  order = { by, descending: by === order.by ? !order.descending : by === "score" };
  capture.flows = sorted(capture.flows, order);
  showFlows(true);
}

function onOpen(flow) {
  const { files } = capture;
  openFlow(flow, (signal) => explainUpload(files, flow, signal));
}

function exportFlows() {
  const { files } = capture;
  const stem = files[0].name.replace(/(\.(pcap|pcapng|cap|gz|zst))+$/i, "");
  download(
    `${stem}-flows.csv`,
    csvOf(shown, (flow) => files[flow.reach.file].name),
  );
}
