// A bar chart, with a line of text that reads out the bar under the pointer.

import { h } from "./dom.js";

/** The next round number: 1, 2 or 5 times a power of ten. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

/**
 * `bars` are { share, text, tone }, with shares of the height from 0 to 1. `scale` labels the
 * height from the top down, `ticks` are { at, text } along the width, and `line` is { share, text }.
 */
export function barChart({ title, bars, scale, ticks, line }) {
  const readout = h("span.muted", line && [h("i.dash"), line.text]);
  const resting = [...readout.childNodes];
  const bar = ({ share, text, tone = "plain" }) =>
    h(`i.${tone}`, {
      "--share": share,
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
