// The model view: learning, the model in use, its candidate and its workers.

import { api } from "./api.js";
import { ask } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { count, detectorName, percent, unixDateTime } from "./format.js";
import { learningDetails, stateBadge, troubles } from "./learning.js";
import { poller, shownIn } from "./poll.js";
import { withQuery } from "./route.js";
import { action, card, facts, loading, note, plainTable, toast } from "./widgets.js";

const SOURCES = { learned: "Learned from the tap", given: "Given with --model" };
const TRIALS = {
  unseen: "Recent flows that it did not learn (fewer is better)",
  confirmed: "Flows of confirmed incidents (more is better)",
  marked_normal: "Flows marked normal (fewer is better)",
};

const [notices, progress, offer, inUse, workers] = [
  h(".stack", loading()),
  h("div"),
  h("div"),
  h("div"),
  h("div"),
];

const updates = poller(
  (signal) =>
    Promise.all([api("learning", { signal }), api("model", { signal }).catch(() => null)]),
  show,
  shownIn(notices),
);

export const modelView = {
  title: "Model",
  element: h(".view.column", h("h1", "Model"), notices, progress, offer, inUse, workers),
  ...updates,
};

/** A button that asks first: each of these changes what alerts, or loads the gateway. */
function command(selector, label, path, question, done, disabled = false) {
  const submit = () => api(path, { method: "POST" });
  async function run() {
    if (!(await ask({ title: `${label}?`, body: h("p", question), confirm: label, submit })))
      return;
    toast(done);
    updates.refresh();
  }
  return action(selector, label, run, { disabled });
}

function show([learning, model]) {
  const { candidate, current, previous } = learning;
  redraw(notices, learning, troubles);
  redraw(progress, learning, learningCard);
  redraw(offer, candidate, () => candidate && candidateCard(candidate));
  redraw(inUse, [model?.id, current, previous], () => model && modelCard(model, learning));
  redraw(workers, model?.workers ?? null, () => model && workersCard(model.workers));
}

function learningCard(learning) {
  const question =
    "It learns from the baseline, without confirmed incidents and with what was marked normal. The model in use stays until you activate the new one.";
  const idle = learning.state !== "training" && learning.baseline_flows > 0;
  const train = command(
    "button",
    "Train a candidate",
    "model/train",
    question,
    "Training has begun",
    !idle,
  );
  return card(
    "Learning",
    h(".row", stateBadge(learning), train),
    h(".padded.stack", learningDetails(learning)),
  );
}

function trainedOn({ flows, from, to }) {
  return flows && `${count(flows)} flows, from ${unixDateTime(from)} to ${unixDateTime(to)} UTC`;
}

function candidateCard({ id, trained_on, trial }) {
  const question =
    "Every worker switches to it, with no flow lost. The model in use is kept for a rollback.";
  const activate = command(
    "button.primary",
    "Activate",
    withQuery("model/activate", { model: id }),
    question,
    "The candidate is being activated",
  );
  const rows = Object.entries(trial ? TRIALS : {})
    .filter(([name]) => trial[name].flows)
    .map(([name, text]) => [
      text,
      ...["flows", "by_current", "by_candidate"].map((key) => count(trial[name][key])),
    ]);
  return card(
    "Candidate",
    activate,
    h(
      ".padded",
      facts([
        ["ID", h("code", id)],
        ["Trained on", trainedOn(trained_on)],
      ]),
    ),
    trial?.stale &&
      h(
        "div",
        note(
          "warn",
          `These figures are old: they compare it with model ${trial.current} at a rate of ${percent(trial.false_alarm_rate)}, and the model or the rate has changed since.`,
        ),
      ),
    rows.length > 0 &&
      plainTable(
        [
          `Flagged at ${percent(trial.false_alarm_rate)}`,
          "Flows",
          trial.stale ? "By the model then in use" : "By the model in use",
          "By the candidate",
        ],
        rows,
      ),
  );
}

function modelCard(model, { current, previous }) {
  const question = `Every worker goes back to model ${previous?.id}.`;
  const rollBack = command(
    "button",
    "Roll back",
    withQuery("model/rollback", { model: previous?.id }),
    question,
    "Going back to the previous model",
    !previous,
  );
  const details = facts([
    ["ID", h("code", model.id)],
    [
      "Source",
      model.calibrated
        ? SOURCES[current?.source]
        : "The starter weights, which rank flows but give no verdicts",
    ],
    ["Trained on", model.calibrated && trainedOn(model.trained_on)],
    ["Detectors", model.detectors.map(detectorName).join(", ")],
    ["Preset", `${model.preset}, which reads ${count(model.snap_bytes)} bytes of each packet`],
    ["Previous model", previous && h("code", previous.id)],
  ]);
  return card("Model in use", rollBack, h(".padded", details));
}

function workersCard(list) {
  const rows = list.map(({ name, device, model, flows_per_second }) => [
    name,
    device,
    h("code", model),
    count(flows_per_second),
  ]);
  return card(
    "Workers",
    null,
    plainTable(["Worker", "Device", "Model", "Capacity, flows a second"], rows),
  );
}
