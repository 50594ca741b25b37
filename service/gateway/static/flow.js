// One flow in the panel: its score, reasons, bytes and Wireshark filter.

import { fill, h } from "./dom.js";
import {
  dateTime,
  destination,
  detectorName,
  duration,
  odds,
  plural,
  size,
  source,
} from "./format.js";
import { heatMap } from "./heatmap.js";
import { linked, nameLink } from "./links.js";
import { openPanel, section } from "./panel.js";
import { scoreBar, scoreText } from "./score.js";
import { badge, copyable, facts, loading, note } from "./widgets.js";

// Explaining may send a capture again, so it waits while someone runs through the rows.
const SETTLE_MS = 120;
// Calibration extrapolates beyond the flows that it saw, and normal flows do land far out there.
const RAREST_SHARE = 0.001;

/** `explain(signal)` fetches the flow's packets, if it has any. */
export function openFlow(scope, flow, explain) {
  const ends = `${source(flow)} → ${destination(flow)}`;
  const title = [h("span.tag", flow.proto), linked(scope, ends)];
  openPanel(title, (signal) => flowDetails(scope, flow, explain, signal));
}

function flowDetails(scope, flow, explain, signal) {
  const why = h("div");
  const packets = h(".sections");

  function showReasons(reasons) {
    const reveal = ({ packet }) =>
      packets.querySelector(`[data-packet="${packet}"]`)?.scrollIntoView({ block: "center" });
    const item = (reason) => h("li", h("button", { onclick: () => reveal(reason) }, reason.text));
    const title = flow.anomalous ? "Why it is odd" : "Its least usual fields";
    fill(why, reasons.length > 0 && section(title, h("ol.reasons", reasons.map(item))));
  }

  function showPackets(found) {
    if (!flow.reasons?.length) showReasons(found.reasons);
    const cold =
      !found.model &&
      note("info", "Reasons and heat need a model that was trained on this network.");
    fill(
      packets,
      section("Wireshark filter", copyable(found.wireshark_filter, "the Wireshark filter")),
      section("Bytes, from the IP header on", cold, heatMap(found.head)),
    );
  }

  async function load() {
    if (signal.aborted) return;
    try {
      showPackets(await explain(signal));
    } catch (error) {
      fill(
        packets,
        note("bad", error.message, " ", h("button.link", { onclick: load }, "Try again")),
      );
    }
  }

  showReasons(flow.reasons ?? []);
  if (explain) {
    fill(packets, loading("Reading its packets"));
    setTimeout(load, SETTLE_MS);
  } else if (flow.has_packets === false) {
    fill(packets, note("info", "This flow's packets are not kept, or no longer."));
  }
  return ["score" in flow && verdict(flow), why, section("Flow", flowFacts(scope, flow)), packets];
}

function meaning(score, anomalous) {
  const share = 10 ** -score;
  if (anomalous === null) return "A rank only: the starter weights do not know this network.";
  if (share > 0.5) return "Most normal flows score this high.";
  if (share >= RAREST_SHARE) return `About ${odds(share)} normal flows scores this high.`;
  return "Few normal flows score this high. Up here a score is a rank, and gives no odds.";
}

function verdict({ score, scores = {}, anomalous = null }) {
  if (score == null)
    return h(".row", badge("Not judged", "info"), h("span.muted", "No model has scored it."));
  const [word, tone] = {
    true: ["Odd", "bad"],
    false: ["Not flagged", "plain"],
    null: ["No verdict", "info"],
  }[anomalous];
  const detectors = Object.entries(scores).map(([name, value]) => [
    h("span", detectorName(name)),
    scoreBar(value, anomalous),
    h("b", { title: value === null && "This detector did not see the flow." }, scoreText(value)),
  ]);
  const figure = h(
    ".row",
    h(anomalous ? "strong.odd" : "strong", scoreText(score)),
    badge(word, tone),
  );
  const words = h("p.muted", meaning(score, anomalous));
  return h(".verdict", h("div", figure, words), h(".detectors", detectors));
}

const volume = (bytes, packets) =>
  bytes != null && `${size(bytes)}${packets == null ? "" : ` in ${plural(packets, "packet")}`}`;

const flowFacts = (scope, flow) =>
  facts([
    ["Name", flow.name && nameLink(scope, flow.name)],
    ["Application", flow.app_proto?.toUpperCase()],
    ["First packet", `${dateTime(flow.timestamp)}${flow.timestamp.slice(19, 26)} UTC`],
    [
      "Lasted",
      flow.duration != null && duration(flow.duration) + (flow.state === "open" ? " so far" : ""),
    ],
    ["Sent", volume(flow.bytes_toserver, flow.pkts_toserver)],
    ["Received", volume(flow.bytes_toclient, flow.pkts_toclient)],
    ["Window", flow.window > 0 && `${flow.window}, a later look at a long flow`],
    ["ICMP type and code", flow.icmp_type != null && `${flow.icmp_type}, ${flow.icmp_code}`],
    ["VLAN", flow.vlan?.join(", ")],
    ["Tunnel", flow.tunnel_id],
    ["Sensor", flow.sensor],
    ["JA4", flow.ja4 && h("code", flow.ja4)],
    ["Flow ID", h("code", flow.flow_id)],
    ["Community ID", flow.community_id && h("code", flow.community_id)],
  ]);
