// A bar chart, with a line of text that reads out the bar under the pointer.

import { h } from "./dom.js";
import { dateTime, unixDateTime, unixTime } from "./format.js";

const MAX_TICKS = 7;
const MIN_STEPS = 24; // a short series stands in the middle of so many
const LONE_STEP_SECONDS = 60;
const DAY = 86_400;
const TICK_SECONDS = [1, 5, 15, 30, 60, 300, 600, 1800, 3600, 7200, 14_400, 43_200, DAY, 7 * DAY];

/** The next round number: 1, 2 or 5 times a power of ten. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

/**
 * `bars` are { share, text, tone, width }, with shares of the height from 0 to 1. `scale` labels the
 * height from the top down, `ticks` are { at, text } along the width, and `line` is { share, text }.
 */
export function barChart({ title, bars, scale, ticks, line }) {
  const readout = h("span.muted", line && [h("i.dash"), line.text]);
  const resting = [...readout.childNodes];
  const bar = ({ share, text, tone = "plain", width = 1 }) =>
    h(`i.${tone}`, {
      "--share": share,
      "--width": width,
      "data-some": share > 0,
      onmouseenter: () => readout.replaceChildren(text),
    });
  const plot = h(
    ".plot",
    {
      role: "img",
      "aria-label": title,
      "--steps": scale.length - 1,
      onmouseleave: () => readout.replaceChildren(...resting),
    },
    bars.map(bar),
    line && h("hr", { "--share": line.share }),
  );
  return h(
    ".chart",
    h("header", h("h3", title), readout),
    h(
      ".scale",
      scale.map((text) => h("span", text)),
    ),
    plot,
    h(
      ".ticks",
      ticks.map(({ at, text }) => h("span", { "--at": at }, text)),
    ),
  );
}

/** Round times between two Unix times. */
function timeTicks(from, to) {
  const seconds = to - from;
  const step =
    TICK_SECONDS.find((one) => seconds / one <= MAX_TICKS) ?? Math.ceil(seconds / MAX_TICKS);
  const part = step < 60 ? [11, 19] : step < DAY ? [11, 16] : [0, 10];
  const ticks = [];
  for (let time = Math.ceil(from / step) * step; time < to - seconds / 50; time += step)
    ticks.push({ at: (time - from) / seconds, text: unixDateTime(time).slice(...part) });
  return ticks;
}

/** A bar for each of `steps`, which have a `time` and may leave gaps. `format` words a value. */
export function timeChart(title, steps, valueOf, format) {
  const times = steps.map((step) => unixTime(step.time));
  const gaps = times.slice(1).map((time, at) => time - times[at]);
  const length = gaps.length ? Math.min(...gaps) : LONE_STEP_SECONDS;
  const margin = Math.max(0, MIN_STEPS - 1 - (times.at(-1) - times[0]) / length) / 2;
  const gap = (width) => ({ share: 0, width, text: format(0) });
  const top = roundUp(Math.max(2, ...steps.map(valueOf)));
  const bars = steps.flatMap((step, at) => [
    { share: valueOf(step) / top, text: `${dateTime(step.time)} UTC: ${format(valueOf(step))}` },
    gap((gaps[at] ?? length) / length - 1),
  ]);
  const ticks = timeTicks(times[0] - margin * length, times.at(-1) + (1 + margin) * length);
  return barChart({
    title,
    bars: [gap(margin), ...bars, gap(margin)],
    scale: [top, top / 2, 0].map(format),
    ticks,
  });
}
