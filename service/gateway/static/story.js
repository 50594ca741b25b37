// An incident told as a story: what happened beside what is usual, when, and what to check next.

import { timeChart } from "./chart.js";
import { h } from "./dom.js";
import { flowsOf, timeline } from "./evidence.js";
import {
  capitalised,
  count,
  dateTime,
  destination,
  detectorName,
  duration,
  headline,
  plural,
  sentence,
  size,
  source,
  unixTime,
} from "./format.js";
import { marks, SEVERITIES } from "./incident-list.js";
import { hostLink, linked, nameLink } from "./links.js";
import { rhythm } from "./rhythm.js";
import { href } from "./route.js";
import { scoreCell, scoreText } from "./score.js";
import { action, badge, card, facts, list, note, stat } from "./widgets.js";

const ATTACK = "https://attack.mitre.org/techniques";
const SENT = ["Bytes sent", "bytes_toserver"];
const VOLUMES = {
  upload: SENT,
  dns_tunnel: SENT,
  long_connection: SENT,
  download: ["Bytes fetched", "bytes_toclient"],
};
const MIN_STEPS = 3;
const NAMED_HOST = /(\S+) \((\S+)\)/g; // as in "laptop (10.0.0.5)"
const ORIGINS = { tap: "The tap", file: "A file", upload: "An upload that was left unfinished" };

/** `onOpen` is called with an example flow. */
export function story(scope, incident, actions, onOpen) {
  const { id, summary, evidence, reasons, next_steps, examples, first_seen, last_seen } = incident;
  const domains = [...incident.names, ...evidence.map(({ name }) => name).filter(Boolean)];
  const named = [...summary.matchAll(NAMED_HOST)].filter(([, , ip]) => incident.hosts.includes(ip));
  const hosts = new Map(named.map(([, name, ip]) => [name, ip]));
  const tell = (text) => linked(scope, text, domains, hosts);
  const [title, rest] = headline(summary);
  const flows = flowsOf({
    src_ip: incident.host ?? incident.src_ip ?? incident.dest_ip,
    first_seen,
    last_seen,
  });
  const others = reasons.filter((text) => !evidence.some((one) => text.includes(one.text)));
  return [
    h(
      ".row",
      h("a", { href: scope.incident() }, "Incidents"),
      h("span.muted", `/ ${id}`),
      badge(...SEVERITIES[incident.severity]),
      marks(incident, scope.offline),
      h(".row.push", actions),
    ),
    h("h1.story", tell(title)),
    h("p.lede", rest && tell(rest)),
    h(".stack", alertNotes(scope, incident)),
    h(
      ".stats.card",
      stat("First seen (UTC)", first_seen.slice(11, 19), first_seen.slice(0, 10)),
      stat(
        "Lasted",
        duration(unixTime(last_seen) - unixTime(first_seen)),
        `Until ${dateTime(last_seen)}`,
      ),
      stat(
        "Flows",
        count(incident.flows),
        h("a", { href: scope.flows(flows) }, "The host's flows then"),
      ),
      stat("Sent", size(incident.bytes_toserver), "To servers"),
      stat("Received", size(incident.bytes_toclient), "From servers"),
    ),
    h(
      ".with-side",
      h(
        ".stack.loose",
        pictures(scope, incident),
        card(
          "What happened",
          null,
          timeline(scope, incident, tell),
          others.length > 0 &&
            h(
              ".padded",
              list(
                "ol.reasons",
                others.map((text) => h("span", tell(text))),
              ),
            ),
        ),
        examples.length > 0 &&
          card(
            "Example flows",
            h("span.muted", `${count(examples.length)} of ${plural(incident.flows, "flow")}`),
            examples.map((flow) => example(scope, flow, onOpen)),
          ),
      ),
      h(
        ".stack.loose",
        next_steps.length > 0 &&
          card("What to check next", null, list("ol.steps", next_steps.map(tell))),
        card("About", null, h(".padded", about(scope, incident))),
      ),
    ),
  ];
}

function alertNotes(scope, { not_alerted, suppressed_by, deliveries = [] }) {
  const undelivered = ({ state, output, place, error }) =>
    note(
      state === "lost" ? "bad" : "warn",
      `The alert ${state === "lost" ? "was lost on its way" : "still waits to go"} to ${output} at ${place}. `,
      error && sentence(error),
    );
  return [
    not_alerted &&
      note("plain", h("b", scope.offline ? "No alert. " : "Not sent. "), sentence(not_alerted)),
    suppressed_by &&
      note(
        "plain",
        "A ",
        h("a", { href: href("tuning") }, "suppression"),
        " covers this incident.",
      ),
    deliveries.filter(({ state }) => state !== "sent").map(undelivered),
  ];
}

function pictures(scope, { evidence, timeline: steps }) {
  const beacon = evidence.find(({ detector }) => detector === "beacon");
  const [title, field] = evidence.map(({ detector }) => VOLUMES[detector]).find(Boolean) ?? [];
  const flows = steps.length >= MIN_STEPS && timeChart("Flows", steps, (step) => step.flows, count);
  const volume = title && steps.length > 0 && timeChart(title, steps, (step) => step[field], size);
  const otherwise = !volume && flows;
  return h(
    ".card.padded.stack.pictures",
    volume,
    beacon ? rhythm(scope, flowsOf(beacon), otherwise) : otherwise,
  );
}

const example = (scope, flow, onOpen) =>
  h(
    ".example.row",
    flow.score != null && scoreCell(flow),
    h("code", linked(scope, `${source(flow)} → ${destination(flow)}`)),
    h("span.grow", flow.name && nameLink(scope, flow.name)),
    action("button.link", "Details", () => onOpen(flow), {
      "data-key": `${flow.flow_id}-${flow.window}`,
    }),
  );

function about(scope, incident) {
  const { technique, host, hosts, names, deliveries = [] } = incident;
  const addresses = [...new Set([host, ...hosts, incident.src_ip, incident.dest_ip])];
  const page = `${ATTACK}/${technique?.id.replace(".", "/")}/`;
  const sent = deliveries.filter(({ state }) => state === "sent").map(({ output }) => output);
  const scores = Object.entries(incident.scores);
  return facts([
    [
      "Technique",
      technique &&
        h(
          "a",
          { href: page, target: "_blank", rel: "noreferrer" },
          `${technique.name}, ${technique.id}`,
        ),
    ],
    [
      "Hosts",
      h(
        ".row",
        addresses.filter(Boolean).map((ip) => hostLink(scope, ip)),
      ),
    ],
    [
      "Names",
      names.length > 0 &&
        h(
          ".row",
          names.map((name) => nameLink(scope, name)),
        ),
    ],
    ["Direction", capitalised(incident.direction)],
    ["Rank", scoreText(incident.severity_score)],
    [
      "Scores",
      scores.map(([name, score]) => `${detectorName(name)} ${scoreText(score)}`).join(", "),
    ],
    ["Signature", `${incident.signature}, ID ${incident.signature_id}`],
    ["Sent to", [...new Set(sent)].join(", ")],
    ["Came from", !scope.offline && ORIGINS[incident.origin]],
    ["Model", incident.model && h("code", incident.model)],
  ]);
}
