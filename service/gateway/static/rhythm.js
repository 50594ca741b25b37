// A beacon's rhythm: the pause before each of its connections. Even bars are a steady timer.

import { barChart, roundUp } from "./chart.js";
import { fill, h } from "./dom.js";
import { clock, dateTime, duration, unixTime } from "./format.js";

const MAX_BARS = 120;
const MIN_BARS = 6;
const TICKS = [0.1, 0.5, 0.9];

/** Shows `otherwise` if the flows are no longer kept, or the beacon is inside one connection. */
export function rhythm(scope, filter, otherwise) {
  const element = h(".rhythm");
  scope.findFlows(filter).then(
    (flows) => fill(element, pauseChart(flows) ?? otherwise),
    () => fill(element, otherwise),
  );
  return element;
}

function pauseChart(flows) {
  const starts = flows.map((flow) => flow.timestamp).sort();
  const pauses = starts
    .slice(1)
    .map((time, at) => ({ time, seconds: unixTime(time) - unixTime(starts[at]) }))
    .slice(-MAX_BARS);
  if (pauses.length < MIN_BARS) return null;
  const median = pauses.map(({ seconds }) => seconds).sort((a, b) => a - b)[pauses.length >> 1];
  const top = roundUp(1.3 * median || 1);
  return barChart({
    title: "Pause before each connection",
    bars: pauses.map(({ time, seconds }) => ({
      share: Math.min(1, seconds / top),
      tone: "odd",
      text: `${dateTime(time)} UTC: ${duration(seconds)}`,
    })),
    scale: [top, top / 2, 0].map((seconds) => `${seconds} s`),
    ticks: TICKS.map((at) => ({
      at,
      text: clock(unixTime(pauses[Math.floor(at * pauses.length)].time)),
    })),
    line: { share: median / top, text: `median, ${duration(median)}` },
  });
}
