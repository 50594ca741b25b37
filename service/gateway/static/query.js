// Filtering and sorting flows. What is worked out for a flow is kept on it, for the next time.

import { addressKey, subnetKeys } from "./address.js";
import { destination, source, unixTime } from "./format.js";
import { isBelow } from "./links.js";

const LAST_PORT = 65_535;

export class FilterError extends Error {}

const sourceKey = (flow) => (flow.sourceKey ??= addressKey(flow.src_ip));
const destinationKey = (flow) => (flow.destinationKey ??= addressKey(flow.dest_ip));
const portKey = (port = 0) => String.fromCharCode(port >> 8, port & 255);

function searchText(flow) {
  const reasons = flow.reasons?.map((reason) => reason.text).join(" ") ?? "";
  const names = `${flow.proto} ${flow.app_proto ?? ""} ${flow.name ?? ""} ${source(flow)} ${destination(flow)} ${flow.flow_id}`;
  return `${names} ${flow.community_id} ${flow.timestamp} ${reasons}`.toLowerCase();
}

function portRange(text) {
  const [, low, high = low] = /^(\d+)(?:-(\d+))?$/.exec(text) ?? [];
  return +low <= +high && +high <= LAST_PORT ? [+low, +high] : null;
}

/** A test of whether a value lies in any of the ranges that `text` lists. */
function inRanges(text, parse, kind) {
  const ranges = text
    .split(/[\s,]+/)
    .filter(Boolean)
    .map((word) => {
      const range = parse(word);
      if (!range) throw new FilterError(`"${word}" is not ${kind}.`);
      return range;
    });
  return (value) => ranges.some(([low, high]) => low <= value && value <= high);
}

function hasEnd(text) {
  const has = inRanges(text, subnetKeys, "an address or a subnet, such as 10.0.0.0/8");
  return (flow) => has(sourceKey(flow)) || has(destinationKey(flow));
}

function instant(text) {
  const utc = /^\d{4}-\d\d-\d\d([ T]\d\d:[\d:.]+)?$/.test(text) && `${text.replace(" ", "T")}Z`;
  const seconds = Date.parse(utc || "") / 1000;
  if (seconds >= 0) return seconds;
  throw new FilterError(`"${text}" is not a time, such as 2027-03-01 14:00.`);
}

/** A whole address matches only itself, so that 10.0.0.1 does not find 10.0.0.10. */
const hasWord = (word) =>
  addressKey(word) ? hasEnd(word) : (flow) => (flow.searchText ??= searchText(flow)).includes(word);

/** Each turns what was typed into a test of a flow, or throws a FilterError. Cheapest first. */
export const FILTERS = {
  odd: () => (flow) => flow.anomalous,
  proto: (name) => (flow) => flow.proto === name || flow.app_proto === name,
  port(text) {
    const ranges = text.replace(/\s*-\s*/g, "-");
    const has = inRanges(ranges, portRange, "a port or a range, such as 53 or 8000-8999");
    return (flow) => has(flow.dest_port) || has(flow.src_port);
  },
  name(text) {
    const domain = text.toLowerCase().replace(/^\*?\.|\.$/g, "");
    return (flow) => isBelow(flow.name, domain);
  },
  ip: hasEnd,
  peer: hasEnd,
  since(text) {
    const since = instant(text);
    return (flow) => unixTime(flow.timestamp) + (flow.duration ?? 0) >= since;
  },
  until(text) {
    const until = instant(text);
    return (flow) => unixTime(flow.timestamp) <= until;
  },
  text(text) {
    const tests = text.toLowerCase().split(/\s+/).map(hasWord);
    return (flow) => tests.every((test) => test(flow));
  },
};

const SORT_KEYS = {
  score: (flow) => flow.score ?? -1,
  time: (flow) => flow.timestamp,
  proto: (flow) => flow.app_proto ?? flow.proto,
  vlan: (flow) => flow.vlan?.[0] ?? -1,
  name: (flow) => flow.name ?? "",
  sent: (flow) => flow.bytes_toserver ?? -1,
  received: (flow) => flow.bytes_toclient ?? -1,
  source: (flow) => sourceKey(flow) + portKey(flow.src_port),
  destination: (flow) => destinationKey(flow) + portKey(flow.dest_port),
};

/** Stable, so that flows with equal keys keep the order of the sort before. */
export function sorted(flows, { by, descending }) {
  const keys = flows.map(SORT_KEYS[by]);
  const sign = descending ? -1 : 1;
  const order = keys.map((_, index) => index);
  order.sort((a, b) => (keys[a] < keys[b] ? -sign : keys[a] > keys[b] ? sign : 0));
  return order.map((index) => flows[index]);
}
