// Addresses and names as links. A scope says where they lead: to the tap's traffic or a capture's.

import { addressKey } from "./address.js";
import { api } from "./api.js";
import { h } from "./dom.js";
import { href } from "./route.js";

const MAX_FLOWS = 500;
const WORD = /([\w:](?:[\w.:-]*\w)?)/;

/** A `filter` has the parameters of GET /flows. */
export const tapScope = {
  host: (ip) => href(`hosts/${ip}`),
  incident: (id) => href(id == null ? "incidents" : `incidents/${id}`),
  flows: (filter) => href("flows", filter),
  findFlows: async (filter, signal) =>
    (await api("flows", { query: { ...filter, limit: MAX_FLOWS }, signal })).flows,
};

export const isBelow = (name, domain) => name === domain || Boolean(name?.endsWith(`.${domain}`));

export const hostLink = (scope, ip, text = ip) => h("a.named", { href: scope.host(ip) }, text);
export const nameLink = (scope, name) => h("a.named", { href: scope.flows({ name }) }, name);

/** `text`, with a link for each address, each of `domains` and each name in `hosts`, a Map. */
export function linked(scope, text, domains = [], hosts = new Map()) {
  const known = (word) => domains.some((name) => isBelow(word, name) || isBelow(name, word));
  return text.split(WORD).map((word, at) => {
    if (at % 2 === 0) return word;
    if (addressKey(word)) return hostLink(scope, word);
    if (hosts.has(word)) return hostLink(scope, hosts.get(word), word);
    const [, start, port] = /^([^:]+)(:\d+)$/.exec(word) ?? [];
    if (start) return [linked(scope, start, domains, hosts), port];
    return domains.includes(word) || (word.includes(".") && known(word))
      ? nameLink(scope, word)
      : word;
  });
}
