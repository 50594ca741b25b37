// The frame of a view that shows one item, such as #/incidents/7, and keeps it up to date.

import { h, redraw } from "./dom.js";
import { poller, shownIn } from "./poll.js";
import { loading } from "./widgets.js";

/** `load(item, signal)` gets the item's name as a part of a path. An error leaves the page as it is. */
export function itemPage(load, draw, interval) {
  const [fault, body] = [h("div"), h(".contents")];
  let item;
  const updates = poller(
    (signal) => load(item, signal),
    (data) => {
      redraw(fault, null, () => null);
      redraw(body, data, draw);
    },
    (error) => {
      shownIn(fault)(error);
      body.querySelector(":scope > .loading")?.remove();
    },
    interval,
  );
  return {
    ...updates,
    element: h(".view.wide", fault, body),
    start({ parts }) {
      item = encodeURIComponent(parts[1]);
      redraw(fault, null, () => null);
      redraw(body, item, () => loading());
      updates.start();
    },
  };
}
