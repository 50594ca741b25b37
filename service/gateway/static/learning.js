// How learning stands: in a word, in notices and in a card.

import { h } from "./dom.js";
import { capitalised, count, duration, percent, plural, sentence } from "./format.js";
import { badge, facts, note } from "./widgets.js";

const TONES = { learning: "info", training: "info", watching: "good" };

const underWay = ({ state }) => state === "learning" || state === "training";
const meter = ({ state, progress }) =>
  h("progress", { value: progress, "aria-label": capitalised(state) });

export function stateBadge(learning) {
  const { state, progress, drift, error } = learning;
  if (state === "watching" && drift.drifting) return badge("Drifting", "warn");
  if (state === "waiting") return badge("Starter weights");
  if (state === "failed") return badge(error ? "Training failed" : "Model refused", "bad");
  const share = underWay(learning) ? ` ${Math.floor(progress * 100)}%` : "";
  return badge(capitalised(state) + share, TONES[state]);
}

export const troubles = ({ error, refused, drift }) => [
  error && note("bad", h("b", "The last training failed. "), sentence(error)),
  refused.map((reason) => note("bad", h("b", "A model was refused. "), sentence(reason))),
  drift.drifting &&
    note(
      "warn",
      h("b", "The traffic has drifted. "),
      `${percent(drift.lasting_alarm_rate)} of flows are flagged, where ${percent(drift.false_alarm_rate)} was set. If it is normal, `,
      h("a", { href: "#/model" }, "train a new model"),
      ".",
    ),
];

export function learningNotice(learning) {
  const silent = !learning.current && " Until then, flows are only ranked.";
  return (
    underWay(learning) &&
    note("info", h(".progress", h("p", sentence(learning.summary), silent), meter(learning)))
  );
}

export function learningDetails(learning) {
  const { flows, baseline_flows, seconds, drift } = learning;
  const drawn = baseline_flows < flows ? `, drawn from ${count(flows)}` : "";
  const held = plural(baseline_flows, "flow") + drawn;
  const flagged =
    drift.flows > 0 &&
    `${count(drift.flagged)} of ${count(drift.flows)} flows, or ${percent(drift.alarm_rate)}`;
  return [
    h("p", sentence(learning.summary)),
    underWay(learning) && meter(learning),
    facts([
      ["Baseline", flows ? `${held} in ${duration(seconds)}` : "Empty: only a tap feeds it"],
      [`Flagged, last ${duration(drift.window_seconds)}`, flagged],
      ["False-alarm rate", flagged && percent(drift.false_alarm_rate)],
      ["Drift", flagged && (drift.drifting ? badge("Drifting", "warn") : badge("None", "good"))],
    ]),
  ];
}
