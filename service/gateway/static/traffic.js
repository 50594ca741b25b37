// The live view's charts: the anomaly rate and the flow rate, over time.

import { barChart, roundUp } from "./chart.js";
import { clock, compact, count, percent, plural, sum } from "./format.js";

const BARS = 60;
const BARS_A_TICK = 12;

/** The series' last `seconds`, in bars that start on whole multiples of their length. */
function barsOf(series, seconds) {
  const length = seconds / BARS;
  const end = series.start + series.flows.length * series.slot_seconds;
  const first = Math.ceil(end / length) * length - seconds;
  return Array.from({ length: BARS }, (_, bar) => {
    const time = first + bar * length;
    const from = (time - series.start) / series.slot_seconds;
    const total = (values) => sum(values.slice(from, from + length / series.slot_seconds));
    const [flows, judged, odd] = [series.flows, series.judged, series.anomalous].map(total);
    return { time, flows, judged, odd, share: odd / (judged || 1), speed: flows / length };
  });
}

/** `rate` is the false-alarm rate, or null while raw thresholds are in use. */
export function trafficCharts(series, seconds, rate) {
  const bars = barsOf(series, seconds);
  const ticks = bars
    .map(({ time }, bar) => ({ time, at: bar / BARS, text: clock(time) }))
    .filter(({ time }) => time % ((seconds / BARS) * BARS_A_TICK) === 0);
  const scale = (top, format) => [top, top / 2, 0].map(format);

  const most = Math.min(1, roundUp(Math.max(2 * (rate ?? 0.001), ...bars.map((bar) => bar.share))));
  const anomalies = barChart({
    title: "Anomaly rate",
    bars: bars.map(({ time, share, odd, judged }) => ({
      share: share / most,
      tone: "odd",
      text: `${clock(time)} UTC: ${count(odd)} of ${plural(judged, "flow")}, ${percent(share)}`,
    })),
    scale: scale(most, percent),
    ticks,
    line: rate && { share: rate / most, text: `false-alarm rate, ${percent(rate)}` },
  });

  const fastest = roundUp(Math.max(1, ...bars.map((bar) => bar.speed)));
  const flows = barChart({
    title: "Flows a second",
    bars: bars.map(({ time, speed, flows }) => ({
      share: speed / fastest,
      text: `${clock(time)} UTC: ${plural(flows, "flow")}`,
    })),
    scale: scale(fastest, compact),
    ticks,
  });
  return [sum(series.judged) > 0 && anomalies, flows];
}
