// Choosing the false-alarm rate, with what it would flag shown before it is applied.

import { api } from "./api.js";
import { capture } from "./capture.js";
import { barChart } from "./chart.js";
import { fill, h, redraw } from "./dom.js";
import { compact, count, detectorName, odds, percent, plural, sum } from "./format.js";
import { poller, shownIn } from "./poll.js";
import { inUse } from "./status.js";
import { action, card, loading, note, stat, toast } from "./widgets.js";

let recent;
let cutoffs;
let stops = []; // { false_alarm_rate, flows }, lowest rate first
let moved = false;

const slider = h("input", { type: "range", min: 0, "aria-label": "False-alarm rate", oninput });
const apply = action("button.primary", "Apply", () =>
  change("PUT", { false_alarm_rate: chosenRate() }),
);
const reset = action("button", "Back to the settings", () => change("DELETE"));
const [messages, figures, chart, current] = [
  h(".stack", loading()),
  h(".stats"),
  h("div"),
  h("span.muted.title"),
];
const ends = h(".row.spread.muted", h("small", "Fewer alarms"), h("small", "Fewer misses"));
const controls = h(
  ".stack",
  { hidden: true },
  figures,
  h(".ladder", chart, slider, ends),
  h(".row", current, reset, apply),
);

const updates = poller(
  (signal) => Promise.all([api("recent", { signal }), api("thresholds", { signal })]),
  (data) => {
    [recent, cutoffs] = data;
    stops = recent.would_flag.toReversed();
    slider.max = stops.length - 1;
    const away = stops.map((stop) =>
      Math.abs(Math.log(stop.false_alarm_rate / cutoffs.false_alarm_rate)),
    );
    if (!moved) slider.value = away.indexOf(Math.min(...away));
    draw();
  },
  (error) => {
    controls.hidden = true;
    shownIn(messages)(error);
  },
);

export const rateCard = {
  element: card("False-alarm rate", null, h(".padded", messages, controls)),
  ...updates,
};

const chosenRate = () => stops[slider.value].false_alarm_rate;

function oninput() {
  moved = true;
  draw();
}

async function change(method, json) {
  const now = await api("thresholds", { method, json });
  moved = false;
  toast(`The false-alarm rate is now ${percent(now.false_alarm_rate)}`);
  await updates.refresh();
}

const captureCounts = new WeakMap();

/** For each stop, how many of the loaded capture's flows it would flag. */
function countCapture({ flows }) {
  if (captureCounts.get(flows)?.length !== flows.length) {
    const scores = flows.filter((flow) => flow.anomalous != null).map((flow) => flow.score);
    let above = scores;
    const flagged = stops.toReversed().map(({ false_alarm_rate }) => {
      const cutoff = -Math.log10(false_alarm_rate);
      return (above = above.filter((score) => score > cutoff)).length;
    });
    captureCounts.set(flows, {
      length: flows.length,
      judged: scores.length,
      flagged: flagged.reverse(),
    });
  }
  return captureCounts.get(flows);
}

function draw() {
  const [at, rate] = [slider.valueAsNumber, chosenRate()];
  const isOld = (model) => model && inUse.model && model !== inUse.model;
  const [oldFlows, oldCapture] = [recent.model, capture?.judgedBy?.model].map(isOld);
  const live = { judged: oldFlows ? 0 : recent.judged, flagged: stops.map((stop) => stop.flows) };
  const loaded = capture && !oldCapture ? countCapture(capture) : null;
  const would = (label, { judged, flagged }, none) =>
    judged
      ? stat(
          label,
          plural(flagged[at], "flow"),
          `of ${count(judged)}, or ${percent(flagged[at] / judged)}`,
        )
      : stat(label, "–", none);
  const unjudged = (old) =>
    old ? "Scored by the model before this one" : "No flow has had a verdict";
  fill(
    figures,
    stat("Rate", percent(rate), `Aims at ${odds(rate)} normal flows`),
    would(
      "Would flag, in the last hour",
      live,
      sum(recent.series.flows) ? unjudged(oldFlows) : "No recent flows",
    ),
    would(
      "Would flag, in the capture",
      loaded ?? {},
      capture?.flows.length ? unjudged(oldCapture) : "No capture is loaded",
    ),
  );
  const [source, counts] =
    live.judged || !loaded?.judged ? ["the last hour", live] : ["the capture", loaded];
  redraw(
    chart,
    [source, counts.flagged, counts.judged > 0, at],
    () => counts.judged > 0 && ladder(source, counts.flagged, at),
  );

  const raw = Object.entries(cutoffs.thresholds).map(
    ([name, value]) => `${detectorName(name)} ${value}`,
  );
  redraw(
    messages,
    raw,
    () =>
      raw.length > 0 &&
      note("warn", `Raw thresholds are in use: ${raw.join(", ")}. Applying a rate clears them.`),
  );
  fill(
    current,
    raw.length
      ? "No rate is in use."
      : `In use: ${percent(cutoffs.false_alarm_rate)}. A change holds for every worker, from now on.`,
  );
  slider.ariaValueText = percent(rate);
  apply.disabled = rate === cutoffs.false_alarm_rate && !raw.length;
  controls.hidden = false;
}

function ladder(source, flagged, chosen) {
  const powers = Math.ceil(Math.log10(Math.max(10, ...flagged)));
  return barChart({
    title: `Flows of ${source} that each rate would flag`,
    bars: stops.map(({ false_alarm_rate }, at) => ({
      share: flagged[at] && Math.log10(flagged[at]) / powers + Number.EPSILON,
      tone: at === chosen ? "odd" : "plain",
      text: `${percent(false_alarm_rate)}: ${plural(flagged[at], "flow")}`,
    })),
    scale: Array.from({ length: powers + 1 }, (_, step) => compact(10 ** (powers - step))),
    ticks: stops
      .map(({ false_alarm_rate: rate }, at) => ({
        rate,
        at: (at + 0.5) / stops.length,
        text: percent(rate),
      }))
      .filter(({ rate }) => rate.toExponential().startsWith("1e")),
  });
}
