// The tuning view: the two ways to have fewer alerts.

import { h } from "./dom.js";
import { rateCard } from "./rate.js";
import { suppressionsCard } from "./suppressions.js";

const cards = [rateCard, suppressionsCard];

export const tuningView = {
  title: "Tuning",
  element: h(
    ".view.column",
    h("h1", "Tuning"),
    cards.map((card) => card.element),
  ),
  start: () => cards.forEach((card) => card.start()),
  stop: () => cards.forEach((card) => card.stop()),
};
