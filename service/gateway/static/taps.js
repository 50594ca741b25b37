// The taps: their counts, and what is wrong with them.

import { h } from "./dom.js";
import { count, sum } from "./format.js";
import { badge, empty, note, plainTable } from "./widgets.js";

const named = (tap) => h("b", `${tap.name} on ${tap.host}`);

export const tapWarnings = (taps) =>
  taps.map((tap) => [
    !tap.up && note("bad", named(tap), " is down."),
    Object.values(tap.warnings).map((text) => note("warn", named(tap), `: ${text}.`)),
  ]);

function cells(tap) {
  const dropped = Object.entries(tap.packets_dropped).filter(([, packets]) => packets);
  const reasons = dropped.map(([reason, packets]) => `${reason} ${count(packets)}`).join(", ");
  const state = Object.keys(tap.warnings).length
    ? badge("Up, with warnings", "warn")
    : badge("Up", "good");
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
