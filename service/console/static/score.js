// How a score looks, wherever it is shown.

import { h } from "./dom.js";

const FULL_BAR = 8;

export const scoreText = (score) => (score == null ? "–" : score.toFixed(score < 100 ? 1 : 0));

export const scoreBar = (score, odd) =>
  h(odd ? "span.bar.odd" : "span.bar", { "--share": Math.min(1, (score ?? 0) / FULL_BAR) });

export const scoreCell = ({ score, anomalous }) =>
  h(
    anomalous ? "span.score.odd" : "span.score",
    h("b", scoreText(score)),
    scoreBar(score, anomalous),
    anomalous && h("span.unseen", "odd"),
  );
