// The form for a new suppression.

import { api } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { DETECTOR_OPTIONS } from "./format.js";
import { field, select, toast } from "./widgets.js";

const EXPIRIES = [
  ["1h", "In an hour"],
  ["24h", "In a day"],
  ["7d", "In a week"],
  ["30d", "In 30 days"],
  ["", "Never"],
];

/** Starts from what the flows of `incident` have in common. Resolves to whether a rule was added. */
export function askSuppression(incident = {}) {
  const box = (name, label, placeholder = "Any") =>
    field(
      label,
      h("input", { name, value: incident[name], placeholder, maxlength: 500, spellcheck: "false" }),
    );
  const expires = select({ name: "expires" }, EXPIRIES);
  expires.value = "7d";
  const fields = h(
    ".pairs",
    box("src_ip", "Source address or subnet"),
    box("dest_ip", "Destination address or subnet"),
    box("proto", "Protocol"),
    box("dest_port", "Destination port or range"),
    field("Detector", select({ name: "detector" }, [["", "Any"], ...DETECTOR_OPTIONS])),
    field("Expires", expires),
  );
  return ask({
    title:
      incident.id == null ? "Add a suppression" : `Suppress flows like incident ${incident.id}`,
    body: [
      h("p.muted", "Flows that match every filled field raise no more incidents."),
      fields,
      box("comment", "Comment", "Why this is expected"),
    ],
    confirm: "Suppress",
    async submit(values) {
      const given = Object.entries(values).filter(([, value]) => value.trim());
      await api("suppressions", { method: "POST", json: Object.fromEntries(given) });
      toast("Suppressed from now on");
    },
  });
}
