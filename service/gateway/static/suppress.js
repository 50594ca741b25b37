// The form for a new suppression, which shows what the rule would cover before it is added.

import { api } from "./api.js";
import { ask } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { count, DETECTOR_OPTIONS, headline, plural, sentence } from "./format.js";
import { poller } from "./poll.js";
import { field, list, note, select, toast } from "./widgets.js";

const EXPIRIES = [
  ["1h", "In an hour"],
  ["24h", "In a day"],
  ["7d", "In a week"],
  ["30d", "In 30 days"],
  ["", "Never"],
];
const MAX_LISTED = 5;

/** Starts from what the flows of `incident` have in common. Resolves to whether a rule was added. */
export function askSuppression(incident = {}) {
  const start = {
    ...incident,
    domain: incident.names?.length === 1 && !incident.dest_ip ? incident.names[0] : null,
  };
  const box = (name, label, placeholder = "Any") =>
    field(
      label,
      h("input", { name, value: start[name], placeholder, maxlength: 500, spellcheck: "false" }),
    );
  const expires = select({ name: "expires" }, EXPIRIES);
  expires.value = "7d";
  const fields = h(
    ".pairs",
    { oninput: () => previews.refresh() },
    box("src_ip", "Source address or subnet"),
    box("dest_ip", "Destination address or subnet"),
    box("domain", "Domain, and all below it"),
    box("dest_port", "Destination port or range"),
    box("proto", "Protocol"),
    field("Detector", select({ name: "detector" }, [["", "Any"], ...DETECTOR_OPTIONS])),
  );
  const covered = h(".stack", { role: "status" });
  const previews = poller(
    async (signal) => {
      const json = given(
        [...fields.querySelectorAll("[name]")].map((one) => [one.name, one.value]),
      );
      const some = Object.keys(json).length > 0;
      return some && api("suppressions/preview", { method: "POST", json, signal });
    },
    (preview) => redraw(covered, preview, () => preview && coverage(preview, incident.id)),
    ({ message }) => redraw(covered, message, () => note("warn", sentence(message))),
    null,
  );
  previews.start();
  return ask({
    title:
      incident.id == null ? "Add a suppression" : `Suppress flows like incident ${incident.id}`,
    body: [
      h("p.muted", "Flows that match every filled field raise no more incidents."),
      fields,
      covered,
      h(".pairs", box("comment", "Comment", "Why this is expected"), field("Expires", expires)),
    ],
    confirm: "Suppress",
    async submit(values) {
      await api("suppressions", { method: "POST", json: given(Object.entries(values)) });
      toast("Suppressed from now on");
    },
  }).finally(previews.stop);
}

const given = (entries) => Object.fromEntries(entries.filter(([, value]) => value.trim()));

function coverage({ alerts, total, duplicate_of }, id) {
  const others = alerts.filter((one) => one.id !== id);
  const listed = others.slice(0, MAX_LISTED).map((one) => `${one.id}: ${headline(one.summary)[0]}`);
  const unlisted = total - (alerts.length - others.length) - listed.length;
  const missed = id != null && total === alerts.length && others.length === alerts.length;
  return [
    duplicate_of && note("warn", "This rule exists already. Adding it only renews that one."),
    note(
      others.length || missed ? "warn" : "plain",
      `It would cover ${plural(total, "incident")} of the history`,
      missed && ", and not all of this one",
      others.length ? [id != null && !missed && ", this one and", ":", list("ul", listed)] : ".",
      unlisted > 0 && `and ${count(unlisted)} more.`,
    ),
  ];
}
