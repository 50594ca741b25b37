// Filtering and sorting flows. What is worked out for a flow is kept on it, for the next time.

import { addressKey, subnetKeys } from "./address.js";
import { destination, source } from "./format.js";

const LAST_PORT = 65_535;

export class FilterError extends Error {}

const sourceKey = (flow) => (flow.sourceKey ??= addressKey(flow.src_ip));
const destinationKey = (flow) => (flow.destinationKey ??= addressKey(flow.dest_ip));
const portKey = (port = 0) => String.fromCharCode(port >> 8, port & 255);

function searchText(flow) {
  const reasons = flow.reasons.map((reason) => reason.text).join(" ");
  const names = `${flow.proto} ${source(flow)} ${destination(flow)} ${flow.flow_id}`;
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

/** Each turns what was typed into a test of a flow, or throws a FilterError. Cheapest first. */
export const FILTERS = {
  odd: () => (flow) => flow.anomalous,
  proto: (name) => (flow) => flow.proto === name,
  port(text) {
    const ranges = text.replace(/\s*-\s*/g, "-");
    const has = inRanges(ranges, portRange, "a port or a range, such as 53 or 8000-8999");
    return (flow) => has(flow.dest_port) || has(flow.src_port);
  },
  address(text) {
    const has = inRanges(text, subnetKeys, "an address or a subnet, such as 10.0.0.0/8");
    return (flow) => has(sourceKey(flow)) || has(destinationKey(flow));
  },
  text(text) {
    const words = text.toLowerCase().split(/\s+/);
    return (flow) => words.every((word) => (flow.searchText ??= searchText(flow)).includes(word));
  },
};

const SORT_KEYS = {
  score: (flow) => flow.score,
  time: (flow) => flow.timestamp,
  proto: (flow) => flow.proto,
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
