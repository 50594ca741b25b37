// Dropped files: hunting through them for incidents, and then scoring each flow of a capture.

import { api } from "./api.js";
import { count, sum } from "./format.js";
import { huntFiles, scoreFiles, scoreTogether } from "./upload.js";

const MAX_FLOWS = 1_000_000; // a browser's tab has room for little more
const TOO_MANY = `Stopped at ${count(MAX_FLOWS)} flows, the most that this page holds. For more, use oddflow score.`;
const IN_TURN =
  "The flows were scored one file after the other, so files that overlap in time may have given false scores.";
const TOO_LARGE = "These files are too large to hunt through here: use oddflow hunt.";
const SERIALS = 2 ** 32;

/** What is loaded, which the tuning view reads too. */
export let capture = null;

// The files cannot be opened again without the user.
addEventListener("beforeunload", (event) => capture?.flows.length && event.preventDefault());

/** `onChange(waitingFor)` is called at each step, and while the gateway cannot be reached. */
export async function loadCapture(chosen, withoutModel, onChange) {
  capture?.upload?.abort();
  chosen.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const largest = chosen.reduce((a, b) => (b.size > a.size ? b : a));
  const mine = (capture = {
    chosen,
    withoutModel,
    name: largest.name + (chosen.length > 1 ? ` and ${count(chosen.length - 1)} more` : ""),
    files: chosen.filter((file) => file.size),
    bytes: sum(chosen.map((file) => file.size)),
    faults: chosen.filter((file) => !file.size).map((file) => `${file.name} is empty.`),
    upload: new AbortController(),
    flows: [],
    opened: [], // for each file, how many flows had begun by its end
  });
  const { signal } = mine.upload;
  const changed = (waitingFor) => mine === capture && onChange(waitingFor);
  changed();
  try {
    if (mine.files.length && (await hunt(mine, signal, changed)))
      await score(mine, signal, changed);
  } catch (error) {
    if (signal.aborted) mine.cancelled = true;
    else mine.faults.push(error.message);
  }
  mine.upload = null;
  changed();
}

const judge = async (model, signal) => ({ model, thresholds: await api("thresholds", { signal }) });

/** Resolves to whether the files may have packets to score. */
async function hunt(mine, signal, changed) {
  try {
    mine.hunt = await huntFiles(mine.files, mine.withoutModel, signal, changed);
  } catch (error) {
    if (signal.aborted || !error.status || error.status === 400) throw error;
    mine.faults.push(error.status === 413 ? TOO_LARGE : `The hunt failed: ${error.message}`);
    return true;
  }
  const { flows, summary } = mine.hunt;
  const toScore = summary.packets > 0 && !mine.withoutModel;
  if (!toScore) mine.flows = flows;
  if (summary.model) mine.judgedBy = await judge(summary.model, signal);
  return toScore;
}

async function score(mine, signal, changed) {
  const key = (flow) => `${flow.timestamp} ${flow.src_ip} ${flow.src_port} ${flow.dest_port}`;
  const sized = new Map(mine.hunt?.flows.map((flow) => [key(flow), flow]));
  const withSizes = (flow, reach) => ({ ...sized.get(key(flow)), ...flow, reach });
  mine.sent = 0;
  changed();
  for await (const { flows, summary, reach } of scoreFiles(mine.files, signal, changed)) {
    mine.judgedBy ??= await judge(summary.model, signal);
    signal.throwIfAborted();
    const kept = flows.slice(0, MAX_FLOWS - mine.flows.length);
    for (const flow of kept) mine.flows.push(withSizes(flow, reach));
    Object.assign(mine, { summary, sent: reach.bytes });
    mine.opened[reach.file] = summary.opened_flows;
    if (kept.length < flows.length) throw new Error(TOO_MANY);
    changed();
  }
  // Files that overlap in time, as those of a link's two directions do, give other flows in turn.
  if (mine.files.length > 1 && mine.hunt && mine.hunt.summary.flows !== mine.summary.flows) {
    const together = await scoreTogether(mine.files, signal, changed);
    if (!together) return void mine.faults.push(IN_TURN);
    const flows = together.flows.map((flow) => withSizes(flow, { together: true }));
    Object.assign(mine, { flows, summary: together.summary, opened: [] });
  }
}

/** Names the file that has a flow's first packet. An ID's low half counts flows as they begin. */
export function fileFinder({ files, flows, opened }) {
  const serial = (flow) => ((flow.flow_id % SERIALS) - (flows[0].flow_id % SERIALS)) | 0;
  const first = flows.reduce((least, flow) => Math.min(least, serial(flow)), 0);
  const fileOf = (flow) =>
    flow.window ? flow.reach.file : opened.findIndex((begun) => serial(flow) - first < begun);
  return opened.length > 0 && ((flow) => files[fileOf(flow)].name);
}
