// Incidents as rows, each a link to its story.

import { h } from "./dom.js";
import { capitalised, dateTime, headline, plural, signName } from "./format.js";
import { badge } from "./widgets.js";

export const SEVERITIES = { 1: ["High", "bad"], 2: ["Medium", "warn"], 3: ["Low", "plain"] };
const VERDICTS = { normal: ["Normal", "good"], confirmed: ["Confirmed", "bad"] };
const DELIVERIES = { lost: ["Alert lost", "bad"], waiting: ["Alert waiting", "warn"] };

export function marks({ alerted, verdict, suppressed_by, deliveries = [] }, offline) {
  const trouble = Object.keys(DELIVERIES).find((state) =>
    deliveries.some((delivery) => delivery.state === state),
  );
  return [
    alerted && badge(...(DELIVERIES[trouble] ?? [offline ? "Would alert" : "Alerted", "info"])),
    suppressed_by && badge("Suppressed"),
    verdict && badge(...VERDICTS[verdict]),
  ];
}

export function incidentList(scope, incidents) {
  function row(incident) {
    const { id, severity, direction, detectors, summary, flows, last_seen } = incident;
    const [title, rest] = headline(summary);
    const about = [capitalised(direction), ...new Set(detectors.map(signName))].join(" · ");
    return h(
      "a.incident",
      { href: scope.incident(id), "data-key": id },
      badge(...SEVERITIES[severity]),
      h("span.what", { title: rest && summary }, h("b", title), h("span.muted", about)),
      h("span.row", marks(incident, scope.offline)),
      h("span.when", h("span", plural(flows, "flow")), h("span.muted", dateTime(last_seen))),
    );
  }

  return h(".incidents", { onkeydown }, incidents.map(row));
}

function onkeydown(event) {
  const { nextSibling: next, previousSibling: previous } = event.target;
  const to = { ArrowDown: next, j: next, ArrowUp: previous, k: previous }[event.key];
  if (!to || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  to.focus();
}
