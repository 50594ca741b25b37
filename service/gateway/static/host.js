// One host: its incidents, its traffic, what is new for it and what is usual, and its peers.

import { api } from "./api.js";
import { timeChart } from "./chart.js";
import { h } from "./dom.js";
import { count, dateTime, plural, size } from "./format.js";
import { HOSTS_INTERVAL_MS, periodChoice, periodText } from "./hosts.js";
import { incidentList } from "./incident-list.js";
import { itemPage } from "./item-page.js";
import { hostLink, linked, nameLink, tapScope } from "./links.js";
import { href, keepQuery } from "./route.js";
import { scoreText } from "./score.js";
import { card, empty, facts, list, plainTable, stat } from "./widgets.js";

const DOMAIN = /[\w-]+(?:\.[\w-]+)*\.[a-z][\w-]*/gi;

const period = periodChoice({
  oninput() {
    keepQuery({ hours: period.value });
    page.refresh();
  },
});
const page = itemPage(
  (ip, signal) => api(`hosts/${ip}`, { query: { hours: period.value || null }, signal }),
  draw,
  HOSTS_INTERVAL_MS,
);

export const hostView = {
  title: "Host",
  ...page,
  start(route) {
    period.value = route.query.hours ?? "";
    page.start(route);
  },
};

function draw(host) {
  const { ip, names, mac, risk, flows, incident_count, peer_count } = host;
  const search = h("a", { href: tapScope.flows({ ip }) }, "Search them");
  return [
    h(".row", h("a", { href: href("hosts") }, "Hosts"), h("span.muted", `/ ${ip}`)),
    h(
      ".heading",
      h("h1.story.title", names.length ? `${names[0]} (${ip})` : ip),
      h("span.muted", periodText(host)),
      period,
    ),
    h(
      ".stats.card",
      stat("Risk", risk ? scoreText(risk) : "–", plural(incident_count, "incident")),
      stat("Flows", count(flows), search),
      stat("Sent", size(host.bytes_sent)),
      stat("Received", size(host.bytes_received)),
      stat(
        "Peers",
        count(peer_count),
        host.profile && `${count(host.new_count)} with something new`,
      ),
    ),
    h(
      ".with-side",
      h(".stack.loose", incidentsCard(host), newCard(host), trafficCard(host), peersCard(host)),
      h(
        ".stack.loose",
        usualCard(host),
        (names.length > 0 || Boolean(mac)) &&
          card(
            "Names",
            null,
            h(
              ".padded",
              facts([
                [
                  "Known as",
                  names.length > 0 &&
                    h(
                      ".row",
                      names.map((name) =>
                        name.includes(".") ? nameLink(tapScope, name) : h("span", name),
                      ),
                    ),
                ],
                ["MAC address", mac && h("code", mac)],
              ]),
            ),
          ),
      ),
    ),
  ];
}

const tally = (shown, all) => all > shown.length && `${count(shown.length)} of ${count(all)}`;

function incidentsCard({ ip, incidents, incident_count }) {
  const all = h(
    "a",
    { href: href("incidents", { ip }) },
    tally(incidents, incident_count) || "Search",
  );
  return incidents.length > 0 && card("Incidents", all, incidentList(tapScope, incidents));
}

function trafficCard({ traffic }) {
  const chart = (title, name, format) => timeChart(title, traffic, (step) => step[name], format);
  return (
    traffic.length > 0 &&
    card(
      "Traffic",
      null,
      h(
        ".padded.stack.low-charts",
        chart("Bytes sent", "bytes_sent", size),
        chart("Bytes received", "bytes_received", size),
        chart("Flows", "flows", count),
      ),
    )
  );
}

function peerTable(ip, peers) {
  const cells = (peer) => {
    const [others, { name }] = [peer.service_count - peer.services.length, peer];
    const flows = tapScope.flows({ ip, peer: peer.ip, name });
    return [
      [
        h("span.muted", peer.opened ? "to " : "from "),
        name ? nameLink(tapScope, name) : hostLink(tapScope, peer.ip),
      ],
      peer.services.join(", ") + (others ? ` and ${count(others)} more` : ""),
      h("a", { href: flows }, count(peer.flows)),
      size(peer.bytes_sent),
      size(peer.bytes_received),
      dateTime(peer.first_seen).slice(5, 16),
    ];
  };
  const titles = ["Peer", "Services", "Flows", "Sent", "Received", "Since (UTC)"];
  return h(".some-rows", plainTable(titles, peers.map(cells)));
}

const newCard = (host) =>
  host.profile &&
  host.flows > 0 &&
  card(
    "What is new",
    h(
      "span.muted",
      tally(host.new, host.new_count) || "Peers and services that its baseline lacks",
    ),
    host.new.length
      ? peerTable(host.ip, host.new)
      : empty("Nothing", "Its baseline had each of these peers and services."),
  );

const peersCard = ({ ip, peers, peer_count }) =>
  card(
    "Peers",
    h("span.muted", tally(peers, peer_count)),
    peers.length
      ? peerTable(ip, peers)
      : empty("No traffic", "The flow log has no flow of it in this time."),
  );

function usualCard({ profile }) {
  const tell = (text) => linked(tapScope, text, text.match(DOMAIN) ?? []);
  const part = (title, texts) =>
    texts.length > 0 &&
    h("section", title && h("h3", title), list("ul.sentences", texts.map(tell)));
  let body = empty("No baseline yet", "This is known once a model has been trained.");
  if (profile?.known) {
    const { usual, serves, similar } = profile;
    const alike = similar.length ? [similar.join(", ")] : [];
    body = h(
      ".padded.stack",
      part(null, usual),
      part("It serves", serves),
      part("Hosts like it", alike),
    );
  } else if (profile) {
    body = empty(
      "Not in the baseline",
      "The baseline has no flow that it opened or served at home.",
    );
  }
  return card("What is usual", null, body);
}
