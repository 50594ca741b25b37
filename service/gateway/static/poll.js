// Keeping a view up to date while someone can see it.

import { redraw } from "./dom.js";
import { sentence } from "./format.js";
import { note } from "./widgets.js";

const INTERVAL_MS = 2000;

/**
 * Calls `load(signal)` again and again, one at a time, and hands on its result or its error.
 * With an `interval` of null, it is called only by `start` and `refresh`.
 */
export function poller(load, show, fail, interval = INTERVAL_MS) {
  let timer;
  let running = null;

  async function refresh() {
    stop();
    const { signal } = (running = new AbortController());
    const outcome = await load(signal).then(
      (data) => () => show(data),
      (error) => () => fail(error),
    );
    if (signal.aborted) return;
    if (interval) timer = setTimeout(() => document.hidden || refresh(), interval);
    outcome();
  }

  function stop() {
    clearTimeout(timer);
    running?.abort();
    running = null;
  }

  if (interval)
    document.addEventListener("visibilitychange", () => running && !document.hidden && refresh());
  return { start: refresh, stop, refresh: () => running && refresh() };
}

/** A `fail` that shows the error in `element`. */
export const shownIn = (element) => (error) =>
  redraw(element, error.message, (text) => note("bad", sentence(text)));
