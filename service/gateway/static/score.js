// How a score looks, wherever it is shown.

import { h } from "./dom.js";

// Scores have no upper end, so a bar only nears its full length.
const HALF_BAR = 4;

export const scoreText = (score) => (score == null ? "–" : score.toFixed(score < 100 ? 1 : 0));

export const scoreBar = (score, odd) =>
  h(odd ? "span.bar.odd" : "span.bar", { "--share": score > 0 ? score / (score + HALF_BAR) : 0 });

export const scoreCell = ({ score, anomalous }) =>
  h(
    anomalous ? "span.score.odd" : "span.score",
    h("b", scoreText(score)),
    score != null && scoreBar(score, anomalous),
    anomalous && h("span.unseen", "odd"),
  );
