// An incident's evidence in order of time, each piece beside what is usual.

import { h } from "./dom.js";
import { brief, capitalised, dateTime, signName, plural, unixTime } from "./format.js";
import { list } from "./widgets.js";

const MAX_EVENTS = 8; // the weaker ones are folded away

/** The search that finds the flows of a piece of evidence. */
export function flowsOf({ src_ip, dest_ip, dest_port, name, first_seen, last_seen }) {
  const [ip, peer] = [src_ip, !name && dest_ip].filter(Boolean);
  const [since, until] = [first_seen, last_seen].map(dateTime);
  return { ip, peer, name, port: dest_port, since, until: `${until}.999999` };
}

/** An event is the evidence about one host, peer and service. `tell` puts links in a text. */
export function timeline(scope, { evidence, first_seen, last_seen }, tell) {
  const [start, end] = [first_seen, last_seen].map(unixTime);
  const place = (time) => (unixTime(time) - start) / (end - start || 1);
  const hasOneSubject = evidence.every(({ subject }) => subject === evidence[0].subject);
  const events = [
    ...Map.groupBy(evidence, (one) =>
      [one.subject, one.peer, one.proto, one.dest_port].join(),
    ).values(),
  ];

  const piece = ({ detector, subject, text, usual }) => [
    h("b", signName(detector)),
    h("p", tell(hasOneSubject ? capitalised(text) : `${subject} ${text}`)),
    h("p.usual", usual && tell(capitalised(brief([usual])))),
  ];

  function row(event) {
    const widest = event.reduce((a, b) => (b.flows > a.flows ? b : a));
    const distinct = new Map(event.map((one) => [one.text + one.usual, one]));
    const flows = h("a", { href: scope.flows(flowsOf(widest)) }, plural(widest.flows, "flow"));
    return [
      h(
        "header",
        h("small", dateTime(widest.first_seen), widest.flows > 0 && [" · ", flows]),
        h("i.span", { "--from": place(widest.first_seen), "--to": place(widest.last_seen) }),
      ),
      [...distinct.values()].map(piece),
    ];
  }

  const inOrder = (some) =>
    list(
      "ol.timeline",
      some.sort(([a], [b]) => unixTime(a.first_seen) - unixTime(b.first_seen)).map(row),
    );
  const weaker = events.splice(MAX_EVENTS);
  return (
    events.length > 0 && [
      h(
        ".timeline-head",
        h("span", "Sign"),
        h("span", "What it did"),
        h("span", "Against what is usual"),
      ),
      inOrder(events),
      weaker.length > 0 &&
        h("details.weaker", h("summary", plural(weaker.length, "weaker event")), inOrder(weaker)),
    ]
  );
}
