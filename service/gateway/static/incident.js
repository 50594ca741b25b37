// One incident: as a row of a list, and in the panel with what can be done about it.

import { api, request } from "./api.js";
import { download, h, redraw } from "./dom.js";
import { openFlow } from "./flow.js";
import {
  brief,
  capitalised,
  count,
  dateTime,
  destination,
  detectorName,
  duration,
  plural,
  source,
  unixTime,
} from "./format.js";
import { openPanel, section } from "./panel.js";
import { poller, shownIn } from "./poll.js";
import { scoreCell, scoreText } from "./score.js";
import { askSuppression } from "./suppress.js";
import { action, badge, facts, toast } from "./widgets.js";

export const SEVERITIES = { 1: ["High", "bad"], 2: ["Medium", "warn"], 3: ["Low", "plain"] };
const VERDICTS = { normal: ["Normal", "good"], confirmed: ["Confirmed", "bad"] };
const VERDICT_TOASTS = {
  normal: "Marked normal: the next training learns from it",
  confirmed: "Confirmed: training leaves it out",
  null: "Mark removed",
};
const ORIGINS = {
  tap: "The tap",
  file: "A capture file",
  upload: "An upload that was left unfinished",
};

let chosen = null;

const marks = ({ alerted, verdict }) => [
  alerted && badge("Alerted", "info"),
  verdict && badge(...VERDICTS[verdict]),
];

/** Rows that the arrow keys run through. `onChange` is called when one has been marked. */
export function incidentList(incidents, onChange) {
  function row(incident) {
    const { id, severity, reasons, summary, flows, last_seen } = incident;

    function onclick({ currentTarget }) {
      chosen = id;
      for (const other of currentTarget.parentNode.children) other.ariaCurrent = null;
      currentTarget.ariaCurrent = "true";
      currentTarget.focus();
      openIncident(incident, onChange);
    }

    return h(
      "button.incident",
      { "data-key": id, "aria-current": id === chosen && "true", onclick },
      badge(...SEVERITIES[severity]),
      h(
        "span.what",
        h("b", summary),
        h("span.muted", brief([capitalised(incident.direction), ...reasons])),
      ),
      h("span.row", marks(incident)),
      h("span.when", h("span", plural(flows, "flow")), h("span.muted", dateTime(last_seen))),
    );
  }

  function onkeydown(event) {
    const { nextSibling: next, previousSibling: previous } = event.target;
    const to = { ArrowDown: next, j: next, ArrowUp: previous, k: previous }[event.key];
    if (!to || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    to.click();
  }

  return h(".incidents", { onkeydown }, incidents.map(row));
}

function openIncident(first, onChange) {
  const [body, fault] = [h(".sections"), h("div")];
  const path = `alerts/${first.id}`;
  let latest;

  function show(incident) {
    latest = incident;
    redraw(fault, null, () => null);
    redraw(body, incident, () => details(incident, { mark, savePackets, openExample }));
  }

  async function mark(verdict) {
    await api(`${path}/verdict`, { method: "PUT", json: { verdict } });
    show({ ...latest, verdict });
    toast(VERDICT_TOASTS[verdict]);
    updates.refresh();
    onChange();
  }

  async function savePackets() {
    download(`incident-${first.id}.pcap`, await (await request(`${path}/pcap`)).blob());
  }

  function openExample(flow) {
    const query = { flow_id: flow.flow_id, window: flow.window };
    const explain = (signal) => api(`explain/${path}`, { query, signal });
    openFlow(flow, explain, () => openIncident(latest, onChange));
  }

  const updates = poller((signal) => api(path, { signal }), show, shownIn(fault));
  show(first);
  openPanel(`Incident ${first.id}`, (signal) => {
    signal.addEventListener("abort", updates.stop);
    updates.start();
    return [fault, body];
  });
}

function details(incident, { mark, savePackets, openExample }) {
  const { examples, reasons, verdict, first_seen, last_seen } = incident;
  const toggle = (label, value) =>
    action("button", label, () => mark(verdict === value ? null : value), {
      "aria-pressed": String(verdict === value),
    });
  const example = (flow) =>
    h(
      "button.example",
      { "data-key": `${flow.flow_id}-${flow.window}`, onclick: () => openExample(flow) },
      scoreCell(flow),
      h("code", `${source(flow)} → ${destination(flow)}`),
    );
  const noPackets = !examples.some((flow) => flow.has_packets);
  const scores = Object.entries(incident.scores).map(
    ([name, score]) => `${detectorName(name)} ${scoreText(score)}`,
  );
  const lasted = unixTime(last_seen) - unixTime(first_seen);
  return [
    h(
      ".stack",
      h(".row", badge(...SEVERITIES[incident.severity]), marks(incident)),
      h("p.lead", incident.summary),
    ),
    h(
      ".row",
      toggle("Mark normal", "normal"),
      toggle("Confirm", "confirmed"),
      action("button", "Suppress…", () => askSuppression(incident)),
      action("button", "Download pcap", savePackets, {
        disabled: noPackets,
        title: noPackets && "No packets are kept.",
      }),
    ),
    reasons.length > 0 &&
      section(
        "Why it is odd",
        h(
          "ol.reasons",
          reasons.map((text) => h("li", h("span", text))),
        ),
      ),
    examples.length > 0 &&
      section(
        `Examples: ${count(examples.length)} of ${plural(incident.flows, "flow")}`,
        h("div", examples.map(example)),
      ),
    section(
      "Incident",
      facts([
        ["Signature", `${incident.signature}, ID ${incident.signature_id}`],
        ["Scores", scores.join(", ")],
        ["Direction", capitalised(incident.direction)],
        ["First seen", `${dateTime(first_seen)} UTC`],
        [
          "Last seen",
          `${dateTime(last_seen)} UTC${lasted > 0 ? `, ${duration(lasted)} later` : ""}`,
        ],
        ["Came from", ORIGINS[incident.origin]],
        ["Model", h("code", incident.model)],
      ]),
    ),
  ];
}
