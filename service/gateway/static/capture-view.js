// The capture view: drop captures or logs, and get their incidents and hosts, then their flows.

import { capture, loadCapture } from "./capture.js";
import { captureFlows, captureScope, openCaptureFlow } from "./capture-flows.js";
import { fill, h, redraw } from "./dom.js";
import { count, plural, size } from "./format.js";
import { hostTable } from "./hosts.js";
import { incidentList } from "./incident-list.js";
import { closePanel } from "./panel.js";
import { currentRoute, href } from "./route.js";
import { inUse } from "./status.js";
import { story } from "./story.js";
import { action, card, empty, icon, loading, note } from "./widgets.js";

const MAX_ROWS = 200; // of incidents, and of hosts

const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: pick });
const [heading, progress, notes] = [h(".heading"), h(".progress"), h(".stack")];
const [pages, findings, told] = [h("nav.pages"), h(".stack.loose"), h(".view.wide")];
const results = h(".view", heading, progress, notes, pages, findings, captureFlows.element);
const welcome = h(
  ".view.full",
  h(
    ".dropzone",
    icon("upload"),
    h("h1", "Drop a capture or a log here"),
    h("p", "Its incidents and hosts come first, and its flows behind them."),
    action("button.primary", "Choose files", () => picker.click()),
    h(
      "small",
      "pcap, pcapng, Zeek logs or Suricata's eve.json, plain or compressed. Several files are read together. The gateway keeps nothing.",
    ),
  ),
);
let active = false;

export const captureView = {
  title: "Capture",
  element: h(".contents", welcome, results, told, picker),
  start({ query }) {
    active = true;
    captureFlows.restore(query);
    show();
  },
  stop: () => (active = false),
};

inUse.addEventListener("change", () => active && capture && showNotes());

function pick() {
  openFiles([...picker.files]);
  picker.value = "";
}

export function openFiles(files) {
  if (!files.length) return;
  location.hash = href("capture");
  analyse(files);
}

function analyse(files, withoutModel = false) {
  closePanel();
  loadCapture(files, withoutModel, (waitingFor) => active && show(waitingFor));
}

const onFlows = () => currentRoute().parts[1] === "flows";

function show(waitingFor) {
  const [, page, id] = currentRoute().parts;
  const incident =
    page === "incidents" && capture?.hunt?.incidents.find((one) => `${one.id}` === id);
  welcome.hidden = Boolean(capture);
  results.hidden = !capture || Boolean(incident);
  redraw(told, incident, () => incident && story(captureScope, incident, null, openCaptureFlow));
  told.hidden = !incident;
  if (results.hidden) return;
  results.classList.toggle("full", onFlows());
  findings.hidden = onFlows();
  captureFlows.element.hidden = !onFlows();
  showHeading();
  showProgress(waitingFor);
  showNotes();
  if (onFlows()) captureFlows.show();
  else showFindings();
}

function showHeading() {
  const { name, bytes, hunt, upload } = capture;
  const { packets, flows, windows, anomalous: odd } = capture.summary ?? hunt?.summary ?? {};
  const about = [
    size(bytes),
    packets > 0 && plural(packets, "packet"),
    flows != null && plural(flows, "flow"),
    windows > 0 && plural(windows, "later window"),
  ].filter(Boolean);
  redraw(heading, [name, about, odd, !upload], () => [
    h(
      ".title",
      h("h1", name),
      h(
        "p.muted",
        about.join(" · "),
        odd != null && [" · ", h(odd ? "b.odd" : "b", `${count(odd)} odd`)],
      ),
    ),
    upload
      ? action("button", "Cancel", () => capture.upload.abort())
      : action("button", "Analyse again", () => analyse(capture.chosen, capture.withoutModel)),
    action("button", "Open other files", () => picker.click()),
  ]);
  const link = (text, path, chosen) =>
    h("a", { href: href(path), "aria-current": chosen && "page" }, text);
  redraw(pages, onFlows(), (chosen) => [
    link("Incidents and hosts", "capture", !chosen),
    link("All flows", "capture/flows", chosen),
  ]);
}

function showProgress(waitingFor) {
  const { bytes, sent, upload } = capture;
  const meter = h("progress", { value: sent, max: bytes, "aria-label": "Read so far" });
  const step =
    sent == null ? "Hunting for incidents" : `Scoring each flow: ${size(sent)} of ${size(bytes)}`;
  fill(progress, upload && [meter, h("small", waitingFor ? `Trying again: ${waitingFor}` : step)]);
}

function showNotes() {
  const { faults, cancelled, hunt, judgedBy, flows } = capture;
  const summary = (onFlows() && capture.summary) || (hunt?.summary ?? capture.summary);
  const skipped = Object.entries(summary?.skipped ?? {}).map(([why, n]) => `${why} ${count(n)}`);
  const differs = (name) =>
    judgedBy?.[name] &&
    inUse[name] &&
    JSON.stringify(judgedBy[name]) !== JSON.stringify(inUse[name]);
  const changed = ["model", "thresholds"].find(differs);
  const partial =
    onFlows() && !capture.summary && !capture.upload && hunt?.summary.flows > flows.length;
  redraw(
    notes,
    [faults, cancelled, changed, partial, hunt?.summary, onFlows(), summary?.notes, skipped],
    () => [
      hunt && !onFlows() && baselineNote(hunt.summary.model),
      faults.map((text) => note("bad", text)),
      cancelled && note("warn", "Cancelled. This is only what was read until then."),
      changed &&
        note(
          "warn",
          `These figures are old: the ${changed === "model" ? "model" : "false-alarm rate"} has changed. Analyse again for new ones.`,
        ),
      partial &&
        note(
          "info",
          `This page holds ${count(flows.length)} of the flows, first those of the incidents' hosts. For all, use `,
          h("code", "oddflow flows"),
          ".",
        ),
      summary?.notes.map((text) => note("info", withCommands(text))),
      skipped.length > 0 && note("info", `Packets that joined no flow: ${skipped.join(", ")}`),
    ],
  );
}

function baselineNote(model) {
  const { chosen, withoutModel } = capture;
  const again = (label) => action("button.link", label, () => analyse(chosen, !withoutModel));
  const text = model
    ? ["Compared with what is usual on this network. ", again("Leave the model aside")]
    : [
        "With no model, the files are their own baseline: what only one host does stands out. ",
        withoutModel && again("Use the model"),
      ];
  return h("p.muted", text);
}

/** The gateway's notes put commands between backticks. */
const withCommands = (text) =>
  text.split(/`((?:oddflow |--)[^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

function showFindings() {
  const { hunt, upload } = capture;
  const [incidents, hosts] = [hunt?.incidents, hunt?.hosts].map((all) => all?.slice(0, MAX_ROWS));
  const tally = (all) =>
    h(
      "span.muted",
      all.length > MAX_ROWS ? `The first ${MAX_ROWS} of ${count(all.length)}` : count(all.length),
    );
  redraw(findings, [incidents, hosts, !hunt && !upload], () => {
    if (!hunt) return upload && loading("Hunting");
    return [
      card(
        "Incidents",
        tally(hunt.incidents),
        incidents.length
          ? incidentList(captureScope, incidents)
          : empty("No incidents", "Nothing in these files stands out."),
      ),
      hosts.length > 0 && card("Hosts", tally(hunt.hosts), hostTable(captureScope, hosts)),
    ];
  });
}
