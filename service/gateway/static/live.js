// The live view: what the tap sees now.

import { api } from "./api.js";
import { h, redraw } from "./dom.js";
import { openFlow } from "./flow.js";
import { compact, count, percent, plural, sum } from "./format.js";
import { incidentList } from "./incident-list.js";
import { learningNotice, troubles } from "./learning.js";
import { tapScope } from "./links.js";
import { poller, shownIn } from "./poll.js";
import { inUse } from "./status.js";
import { flowTable } from "./table.js";
import { isSilent, tapsTable, tapWarnings } from "./taps.js";
import { trafficCharts } from "./traffic.js";
import { card, empty, loading, select, stat } from "./widgets.js";

const LATEST_INCIDENTS = 6;
const SPEED_SLOTS = 6;
const PATHS = ["recent", "recent/flows", `alerts?limit=${LATEST_INCIDENTS}`, "learning", "taps"];

const [notices, figures, charts] = [h(".stack", loading()), h(".stats.card"), h(".padded.stack")];
const [incidents, taps, ranking] = [h("div"), h("div"), h("span.muted")];
const span = select({ "aria-label": "Time span", oninput: () => updates.refresh() }, [
  [600, "10 minutes"],
  [3600, "1 hour"],
]);
const oddest = flowTable({ id: "oddest", label: "Oddest recent flows", onOpen });
const content = h(
  ".stack.loose",
  { hidden: true },
  figures,
  h(
    ".columns",
    card("Traffic", span, charts),
    card("Latest incidents", h("a", { href: "#/incidents" }, "See all"), incidents),
  ),
  card("Oddest flows of the last hour", ranking, h(".some-flows", oddest.element)),
  card("Taps", null, taps),
);

const updates = poller(
  (signal) =>
    Promise.all([
      ...PATHS.map((path) => api(path, { signal })),
      api("thresholds", { signal }).catch(() => null), // the rest is known without a worker too
    ]),
  show,
  (error) => {
    content.classList.add("stale");
    shownIn(notices)(error);
  },
);

export const liveView = {
  title: "Live",
  element: h(".view", h("h1.unseen", "Live"), notices, content),
  ...updates,
};

function onOpen(flow) {
  const query = { flow_id: flow.flow_id, window: flow.window };
  const explain = (signal) => api("explain/recent", { query, signal });
  openFlow(tapScope, flow, flow.has_packets && explain);
}

/** A flow's verdict by the rate that is in use now. */
const judgedAt = (rate, flow) =>
  rate && flow.anomalous !== null && flow.false_alarm_rate !== rate
    ? { ...flow, anomalous: flow.score > -Math.log10(rate) }
    : flow;

let listed;

function show([{ series }, highest, { alerts, total }, learning, tapStates, cutoffs]) {
  const rate = cutoffs && !Object.keys(cutoffs.thresholds).length ? cutoffs.false_alarm_rate : null;
  const flows = highest.flows.map((flow) => judgedAt(rate, flow));
  content.hidden = false;
  content.classList.remove("stale");
  redraw(
    notices,
    [learning, tapStates.map((tap) => [tap.name, tap.up, tap.warnings, isSilent(tap)])],
    () => [learningNotice(learning), troubles(learning), tapWarnings(tapStates)],
  );
  redraw(figures, [series, rate, total], () => headline(series, rate, total));
  redraw(charts, [series, span.value, rate], () =>
    sum(series.flows)
      ? trafficCharts(series, +span.value, rate)
      : empty(
          "No flows in the last hour",
          "Flows from a tap show here about two seconds after they start.",
        ),
  );
  redraw(incidents, alerts, () =>
    alerts.length
      ? incidentList(tapScope, alerts)
      : empty("No incidents", "What a host does that is not usual for it shows here."),
  );
  redraw(taps, tapStates, tapsTable);
  const old = flows.length > 0 && inUse.model && highest.model !== inUse.model;
  const unjudged = flows[0]?.anomalous === null && "A rank only, until a model is trained";
  redraw(ranking, old ? "Old: scored by the model before this one" : unjudged, (text) => text);
  if (listed !== (listed = JSON.stringify(flows)))
    oddest.show(
      flows,
      empty("No flows yet", "The highest scores are kept here, with their packets."),
    );
}

function headline(series, rate, incidents) {
  const [flows, judged, odd] = [series.flows, series.judged, series.anomalous].map(sum);
  // The last slot is still filling, and a tap may have started less than a minute ago.
  const lately = series.flows.slice(series.flows.findIndex(Boolean), -1).slice(-SPEED_SLOTS);
  const speed = sum(lately) / (lately.length * series.slot_seconds);
  return [
    stat(
      "Flows, last hour",
      count(flows),
      lately.length > 0 && `${compact(speed)} a second in the last minute`,
    ),
    stat(
      "Anomaly rate",
      judged ? percent(odd / judged) : "–",
      judged ? `${plural(odd, "odd flow")} in the last hour` : "No flow has had a verdict",
    ),
    stat("False-alarm rate", rate ? percent(rate) : "–", h("a", { href: "#/tuning" }, "Tune it")),
    stat("Incidents", count(incidents), h("a", { href: "#/incidents" }, "Search them")),
  ];
}
