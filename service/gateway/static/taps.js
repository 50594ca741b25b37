// The taps: their counts, and what is wrong with them.

import { h } from "./dom.js";
import { count, sum, unixDateTime } from "./format.js";
import { badge, empty, note, plainTable } from "./widgets.js";

const SILENT_SECONDS = 20;

export const isSilent = (tap) => tap.idle_seconds >= SILENT_SECONDS;

/** When the last of these taps went silent, to the minute. */
export function silence(taps) {
  if (!taps.some((tap) => tap.packets)) return "No packets yet";
  const seconds = Math.min(...taps.map((tap) => tap.idle_seconds));
  const time = unixDateTime(Date.now() / 1000 - seconds);
  return `No packets since ${time.slice(seconds < 86_400 ? 11 : 0, 16)} UTC`;
}

const named = (tap) => h("b", `${tap.name} on ${tap.host}`);

export const tapWarnings = (taps) =>
  taps.map((tap) => [
    !tap.up && note("bad", named(tap), " is down."),
    tap.up && isSilent(tap) && note("warn", named(tap), `: ${silence([tap])}.`),
    Object.values(tap.warnings).map((text) => note("warn", named(tap), `: ${text}.`)),
  ]);

function cells(tap) {
  const dropped = Object.entries(tap.packets_dropped).filter(([, packets]) => packets);
  const reasons = dropped.map(([reason, packets]) => `${reason} ${count(packets)}`).join(", ");
  const trouble = isSilent(tap)
    ? "Silent"
    : Object.keys(tap.warnings).length && "Up, with warnings";
  const state = trouble ? badge(trouble, "warn") : badge("Up", "good");
  return [
    h("b", tap.name),
    tap.host,
    tap.up ? state : badge("Down", "bad"),
    count(tap.packets),
    [count(sum(Object.values(tap.packets_dropped))), reasons && h("small", ` (${reasons})`)],
    count(tap.flows_shed),
  ];
}

export function tapsTable(taps) {
  if (!taps.length)
    return empty(
      "No tap is running",
      "Start one with ",
      h("code", "oddflow serve --interface eth1"),
      ".",
    );
  return plainTable(
    ["Tap", "Host", "State", "Packets", "Packets dropped", "Flows shed"],
    taps.map(cells),
  );
}
