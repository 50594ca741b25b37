// The form for a new suppression, which shows what the rule would cover before it is added.

import { api } from "./api.js";
import { ask } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { count, DETECTOR_OPTIONS, headline, plural, sentence } from "./format.js";
import { poller } from "./poll.js";
import { action, field, list, note, select, toast } from "./widgets.js";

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
  // An outside service keeps its name when its address changes.
  const byName = incident.direction === "outbound" && incident.names.length === 1;
  const start = byName ? { ...incident, dest_ip: null, domain: incident.names[0] } : incident;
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
    (preview) => redraw(covered, preview, () => preview && coverage(preview, incident.id, widen)),
    ({ message }) => redraw(covered, message, () => note("warn", sentence(message))),
    null,
  );

  /** Keeps only the fields that all of the incident's evidence has in common. */
  function widen() {
    for (const control of fields.querySelectorAll("[name]")) {
      const key = control.name === "domain" ? "name" : control.name;
      if (incident.evidence.some((one) => `${one[key]}` !== control.value.trim()))
        control.value = "";
    }
    return previews.refresh();
  }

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

function coverage({ alerts, total, duplicate_of }, id, widen) {
  const own = alerts.find((one) => one.id === id);
  const others = alerts.filter((one) => one !== own);
  const listed = others.slice(0, MAX_LISTED).map((one) => `${one.id}: ${headline(one.summary)[0]}`);
  const more = total - Boolean(own);
  // The preview lists only the newest, so an incident that it lacks may still be covered.
  const isPartial = id != null && (own ? !own.suppressed_by : total === alerts.length);
  const incidents = plural(more, id == null ? "incident" : "other incident");
  return [
    duplicate_of && note("warn", "This rule exists already. Adding it only renews that one."),
    own?.suppressed_by && note("plain", "It covers all of this incident."),
    isPartial &&
      note(
        "warn",
        `It covers ${own ? "only a part" : "nothing"} of this incident, so the rest can still alert. `,
        action("button.link", "Widen it", widen),
      ),
    note(
      more ? "warn" : "plain",
      `It would cover ${incidents} of the history`,
      more ? [":", list("ul", listed)] : ".",
      more > listed.length && `and ${count(more - listed.length)} more.`,
    ),
  ];
}
