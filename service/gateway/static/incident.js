// The view of one of the tap's incidents: its story, and what can be done about it.

import { api, request } from "./api.js";
import { download } from "./dom.js";
import { openFlow } from "./flow.js";
import { itemPage } from "./item-page.js";
import { tapScope } from "./links.js";
import { story } from "./story.js";
import { askSuppression } from "./suppress.js";
import { action, toast } from "./widgets.js";

const VERDICT_TOASTS = {
  normal: "Marked normal: the next training learns from it",
  confirmed: "Confirmed: training leaves it out",
  null: "Mark removed",
};

const page = itemPage(
  (id, signal) => api(`alerts/${id}`, { signal }),
  (incident) => story(tapScope, incident, actions(incident), (flow) => openExample(incident, flow)),
);

export const incidentView = { title: "Incident", ...page };

function openExample({ id }, flow) {
  const query = { flow_id: flow.flow_id, window: flow.window };
  const explain = (signal) => api(`explain/alerts/${id}`, { query, signal });
  openFlow(tapScope, flow, flow.has_packets && explain);
}

function actions(incident) {
  const path = `alerts/${incident.id}`;

  async function mark(verdict) {
    await api(`${path}/verdict`, { method: "PUT", json: { verdict } });
    toast(VERDICT_TOASTS[verdict]);
    await page.refresh();
  }

  async function suppress() {
    if (await askSuppression(incident)) page.refresh();
  }

  async function savePackets() {
    download(`incident-${incident.id}.pcap`, await (await request(`${path}/pcap`)).blob());
  }

  const toggle = (label, value) =>
    action("button", label, () => mark(incident.verdict === value ? null : value), {
      "aria-pressed": String(incident.verdict === value),
    });
  const noPackets = !incident.examples.some((flow) => flow.has_packets);
  return [
    toggle("Mark normal", "normal"),
    toggle("Confirm", "confirmed"),
    action("button", "Suppress…", suppress),
    action("button", "Download pcap", savePackets, {
      disabled: noPackets,
      title: noPackets && "No packets are kept.",
    }),
  ];
}
