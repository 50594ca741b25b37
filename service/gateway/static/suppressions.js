// The list of suppressions.

import { api } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, dateTime, detectorName } from "./format.js";
import { poller, shownIn } from "./poll.js";
import { askSuppression } from "./suppress.js";
import { action, card, empty, loading, note, plainTable, toast } from "./widgets.js";

const body = h("div", loading());
const updates = poller(
  (signal) => api("suppressions", { signal }),
  (data) => redraw(body, data, draw),
  shownIn(body),
);

const add = action(
  "button",
  "Add a rule",
  async () => (await askSuppression()) && updates.refresh(),
);
export const suppressionsCard = { element: card("Suppressions", add, body), ...updates };

function draw({ suppressions, file_error }) {
  const titles = ["Matches", "Comment", "Expires (UTC)", "Detections held back", ""];
  return [
    file_error &&
      note("bad", `The last edit of the suppressions file is not in effect: ${file_error}`),
    suppressions.length
      ? plainTable(titles, suppressions.map(cells))
      : empty(
          "No suppressions",
          "Suppress an incident, or add a rule, to silence traffic that you expect.",
        ),
  ];
}

function cells(rule) {
  const parts = [
    ["host", rule.ip],
    ["from", rule.src_ip],
    ["to", rule.dest_ip],
    ["domain", rule.domain],
    ["protocol", rule.proto],
    ["port", rule.dest_port],
    ["detector", rule.detector && detectorName(rule.detector)],
  ].filter(([, value]) => value != null);

  async function remove() {
    await api(`suppressions/${encodeURIComponent(rule.id)}`, { method: "DELETE" });
    toast("Suppression deleted");
    updates.refresh();
  }

  return [
    h(
      ".row",
      parts.map(([word, value]) => h("span", h("span.muted", word, " "), h("code", value))),
    ),
    rule.comment,
    rule.expires ? dateTime(rule.expires) : "Never",
    count(rule.suppressed),
    rule.source === "api"
      ? action("button", "Delete", remove, { "data-key": rule.id })
      : h("span.muted", "In the file"),
  ];
}
