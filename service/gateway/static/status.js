// How the service stands: the state in the top bar, and the banner while it does not answer.

import { api, isSigningIn } from "./api.js";
import { h, redraw } from "./dom.js";
import { sentence } from "./format.js";
import { stateBadge } from "./learning.js";
import { poller } from "./poll.js";
import { isSilent, silence } from "./taps.js";
import { badge } from "./widgets.js";

const PATIENCE_MS = 4000;
const FROZEN = "The gateway does not answer, so what this page shows is out of date";

const outage = document.getElementById("outage");
const state = h("a.state", { href: "#/model" });

/** The model's ID and the thresholds that are in use. A `change` event follows each reading. */
export const inUse = Object.assign(new EventTarget(), { model: null, thresholds: null });

async function read(signal) {
  const timer = setInterval(() => isSigningIn() || showOutage(FROZEN, true), PATIENCE_MS);
  const paths = ["model", "taps", "thresholds"];
  return Promise.all(paths.map((path) => api(path, { signal }))).finally(() =>
    clearInterval(timer),
  );
}

function showOutage(message, silent) {
  outage.hidden = !message;
  document.body.classList.toggle("unanswered", silent);
  redraw(outage, message, () => message && `${sentence(message)} Trying again.`);
  if (message) redraw(state, silent, () => badge(silent ? "No answer" : "Not ready", "bad"));
}

function show([{ id, learning }, taps, thresholds]) {
  showOutage("", false);
  const quiet = taps.length > 0 && taps.every(isSilent) && silence(taps);
  redraw(state, [learning, quiet, taps.length], () => {
    if (!learning) return badge("Standing by");
    if (quiet) return badge(quiet, "warn");
    return learning.state === "watching" && !taps.length ? badge("No tap") : stateBadge(learning);
  });
  Object.assign(inUse, { model: id, thresholds }).dispatchEvent(new Event("change"));
}

export function watchStatus() {
  document.getElementById("tools").prepend(state);
  const unanswered = ({ status }) => [0, 502, 504].includes(status);
  poller(read, show, (error) =>
    showOutage(unanswered(error) ? FROZEN : error.message, unanswered(error)),
  ).start();
}
