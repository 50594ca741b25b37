// Sending files to the gateway. They are scored a slice at a time, so flows arrive as it goes.

import { api } from "./api.js";

const MIN_SLICE = 128 << 10;
const MAX_SLICE = 16 << 20;
const SLICE_MS = 1000; // slices grow or shrink to take about this long
const MAX_PARTS = 256; // the gateway's limit
const PATIENCE_MS = 30_000;
const RETRY_MS = 1000;
const PASSING_FAULTS = [0, 429, 502, 503, 504];
const LOST = "The gateway lost this upload, perhaps in a restart. Analyse it again.";

async function formOf(files) {
  const body = new FormData();
  for (const file of files) body.append("file", await read(file, 0, file.size), file.name);
  return body;
}

export const huntFiles = async (files, own_baseline, signal, onWait) =>
  post("hunt", { body: await formOf(files), query: { own_baseline }, signal }, onWait);

/** In one request, which merges the files by time. Nothing, unless all are sound captures. */
export const scoreTogether = async (files, signal, onWait) =>
  post("score", { body: await formOf(files), signal }, onWait).catch((error) => {
    if (error.status !== 400) throw error;
  });

/**
 * Yields { flows, summary, reach } for each slice. `reach` says how far the files have been read:
 * the index of a `file`, the `end` of the slice in it, and the `bytes` of all files.
 */
export async function* scoreFiles(files, signal, onWait) {
  // crypto.randomUUID is absent on plain http.
  const stream = `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
  let seq = 0;
  const settings = { stream, alerts: false, skip_damaged: true };
  const send = (body, extra) =>
    post("score", { body, query: { ...settings, seq: seq++, ...extra }, signal }, onWait);
  // A stream that is left open holds its place for minutes. This request outlives the tab.
  const discard = () =>
    api("score", { method: "DELETE", query: { stream }, keepalive: true }).catch(() => {});
  addEventListener("pagehide", discard);
  try {
    let length = MIN_SLICE;
    let bytes = 0;
    for (const [index, file] of files.entries()) {
      let end = 0;
      do {
        const started = performance.now();
        const slice = await read(file, end, length);
        end += slice.size;
        bytes += slice.size;
        const last = end === file.size;
        const extra = last ? { ends_file: file.name, final: index === files.length - 1 } : {};
        const reply = await send(slice, extra).catch((error) => {
          if (error.status === 409) throw new Error(LOST);
          throw error.status === 400 || error.status === 413 ? inFile(file, error.message) : error;
        });
        const pace = Math.min(4, SLICE_MS / (performance.now() - started));
        length = Math.min(MAX_SLICE, Math.max(MIN_SLICE, Math.round(length * pace)));
        yield { ...reply, reach: { file: index, end, bytes } };
      } while (end < file.size);
    }
  } finally {
    removeEventListener("pagehide", discard);
    discard();
  }
}

/** The gateway keeps nothing, so it gets the files again, as far as `reach`. */
export async function explainUpload(files, flow, reach, signal) {
  const { file = files.length - 1, end = files[file].size, together } = reach;
  const parts = await Promise.all(
    files.slice(0, file + 1).map((one, at) => read(one, 0, at < file ? one.size : end)),
  );
  const body = new FormData();
  // Files may also follow each other in one part, but then one that is cut off spoils the next.
  const perPart = Math.ceil(parts.length / MAX_PARTS);
  while (parts.length) body.append("file", new Blob(parts.splice(0, perPart)), "capture");
  const query = { flow_id: flow.flow_id, window: flow.window, skip_damaged: !together };
  return api("explain", { method: "POST", query, body, signal });
}

const inFile = (file, message) => new Error(`${file.name}: ${message}`);

/** To fetch, a file that cannot be read looks the same as a gateway that is away. */
async function read(file, start, length) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw inFile(file, "It cannot be read. It is a folder, or has changed since it was chosen.");
  }
  return file.slice(start, start + length);
}

/** Tries again through an outage. With a chunk, the gateway goes on where it stopped. */
async function post(path, options, onWait) {
  let failingSince;
  for (;;) {
    try {
      return await api(path, { method: "POST", ...options });
    } catch (error) {
      failingSince ??= performance.now();
      const patient = performance.now() - failingSince < PATIENCE_MS;
      if (!patient || !PASSING_FAULTS.includes(error.status)) throw error;
      onWait(error.message);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}
