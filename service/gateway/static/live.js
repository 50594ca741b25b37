// The live view: what the tap sees now.

import { api } from "./api.js";
import { h, redraw } from "./dom.js";
import { openFlow } from "./flow.js";
import { compact, count, percent, plural, sum } from "./format.js";
import { incidentList } from "./incident.js";
import { learningNotice, troubles } from "./learning.js";
import { poller, shownIn } from "./poll.js";
import { flowTable } from "./table.js";
import { tapsTable, tapWarnings } from "./taps.js";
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
    card("Latest incidents", h("a", { href: "#incidents" }, "See all"), incidents),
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
  openFlow(flow, (signal) => api("explain/recent", { query, signal }));
}

let listed;

function show([{ series }, { flows }, { alerts, total }, learning, tapStates, inUse]) {
  const rate = inUse && !Object.keys(inUse.thresholds).length ? inUse.false_alarm_rate : null;
  content.hidden = false;
  content.classList.remove("stale");
  redraw(notices, [learning, tapStates.map((tap) => [tap.up, tap.warnings])], () => [
    learningNotice(learning),
    troubles(learning),
    tapWarnings(tapStates),
  ]);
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
      ? incidentList(alerts, updates.refresh)
      : empty("No incidents", "Odd flows are grouped into incidents, which show here."),
  );
  redraw(taps, tapStates, tapsTable);
  const unjudged = flows[0]?.anomalous === null;
  redraw(ranking, unjudged, () => unjudged && "A rank only, until a model is trained");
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
    stat("Flows, last hour", count(flows), lately.length > 0 && `Now ${compact(speed)} a second`),
    stat(
      "Anomaly rate",
      judged ? percent(odd / judged) : "–",
      judged ? `${plural(odd, "odd flow")} in the last hour` : "No flow has had a verdict",
    ),
    stat("False-alarm rate", rate ? percent(rate) : "–", h("a", { href: "#tuning" }, "Tune it")),
    stat("Incidents", count(incidents), h("a", { href: "#incidents" }, "Search them")),
  ];
}
