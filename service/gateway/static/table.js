// A table of flows that makes elements only for the rows in view.

import { fill, h } from "./dom.js";
import { brief, destination, size, source } from "./format.js";
import { scoreCell } from "./score.js";

const ROW_PIXELS = 34;
const SPARE_ROWS = 6;
// Browsers limit an element's height. Past this, a pixel of scrolling moves the rows further.
const TALLEST_PIXELS = 8_000_000;

const whole = (text) => h("span", { title: text }, text);

function why({ window, reasons = [] }) {
  const later = window > 0 && h("span.tag", `window ${window}`);
  return [later, whole(brief(reasons.map((reason) => reason.text)))];
}

const hasSize = (flow) => flow.bytes_toserver != null;
const time = ({ timestamp }) => [
  h("span.date", timestamp.slice(0, 10), " "),
  timestamp.slice(11, 19),
];

// A title, a cell's content, and for some a test: the column is left out unless a flow passes it.
const COLUMNS = Object.entries({
  score: ["Score", scoreCell, (flow) => flow.score != null],
  time: ["Time (UTC)", time],
  proto: ["Protocol", (flow) => flow.app_proto?.toUpperCase() ?? flow.proto],
  vlan: ["VLAN", (flow) => flow.vlan?.join(", "), (flow) => flow.vlan],
  source: ["Source", (flow) => whole(source(flow))],
  destination: ["Destination", (flow) => whole(destination(flow))],
  name: ["Name", (flow) => whole(flow.name), (flow) => flow.name],
  sent: ["Sent", (flow) => hasSize(flow) && size(flow.bytes_toserver), hasSize],
  received: ["Received", (flow) => hasSize(flow) && size(flow.bytes_toclient), hasSize],
  why: ["Why it is odd", why, (flow) => flow.reasons?.length || flow.window],
});

const same = (a, b) => a.flow_id === b?.flow_id && a.window === b.window;

/** Without `onSort`, the columns cannot be sorted. */
export function flowTable({ id, label, onOpen, onSort }) {
  let flows = [];
  let columns = [];
  let chosen = null;
  let rows = new Map(); // by index

  const headers = COLUMNS.map(([name, [title]]) => {
    const sorts = onSort && name !== "why";
    const content = sorts ? h("button", { onclick: () => onSort(name) }, title) : title;
    return h(`.${name}`, { role: "columnheader", "data-name": name }, content);
  });
  const head = h(".flow-head", { role: "row", "aria-rowindex": 1 }, headers);
  const body = h(".flow-rows", { role: "rowgroup" });
  const space = h(".flow-space", body);
  const nothing = h("div");
  const attributes = { role: "grid", tabindex: 0, "aria-label": label, "--row": `${ROW_PIXELS}px` };
  const element = h(
    ".flow-table",
    { ...attributes, onscroll: draw, onkeydown },
    head,
    space,
    nothing,
  );
  new ResizeObserver(draw).observe(element);

  const viewPixels = () => element.clientHeight - head.offsetHeight;

  function stretch() {
    const full = flows.length * ROW_PIXELS;
    return full > TALLEST_PIXELS ? (full - viewPixels()) / (TALLEST_PIXELS - viewPixels()) : 1;
  }

  function row(index) {
    const flow = flows[index];
    const cells = columns.map(([name, [, show]]) =>
      h(`.${name}`, { role: "gridcell" }, show(flow)),
    );
    const attributes = { role: "row", id: `${id}-${index}`, "aria-rowindex": index + 2 };
    // While flows arrive, a row may be replaced before a click is complete.
    const onmousedown = (event) => event.button === 0 && open(flow);
    return h(".flow-row", { ...attributes, onmousedown }, cells);
  }

  function draw() {
    const top = element.scrollTop * stretch();
    const first = Math.max(0, Math.floor(top / ROW_PIXELS) - SPARE_ROWS);
    const stop = Math.min(flows.length, Math.ceil((top + viewPixels()) / ROW_PIXELS) + SPARE_ROWS);
    const before = rows;
    rows = new Map();
    element.removeAttribute("aria-activedescendant");
    for (let index = first; index < stop; index++) {
      const made = before.get(index) ?? row(index);
      made.ariaSelected = same(flows[index], chosen);
      if (same(flows[index], chosen)) element.setAttribute("aria-activedescendant", made.id);
      rows.set(index, made);
    }
    body.style.translate = `0 ${element.scrollTop - top + first * ROW_PIXELS}px`;
    const made = [...rows.values()];
    const shown = body.children;
    if (made.length !== shown.length || made[0] !== shown[0]) fill(body, made);
  }

  function open(flow) {
    element.focus({ preventScroll: true });
    chosen = flow;
    onOpen(flow);
    draw();
  }

  function onkeydown(event) {
    if (event.target !== element || event.ctrlKey || event.metaKey || event.altKey) return;
    const page = Math.floor(viewPixels() / ROW_PIXELS);
    const steps = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page };
    const step = { ...steps, Home: -Infinity, End: Infinity, Enter: 0 }[event.key];
    if (step === undefined || !flows.length) return;
    event.preventDefault();
    const now = flows.findIndex((flow) => same(flow, chosen));
    const index = Math.max(0, Math.min(flows.length - 1, now + step));
    open(flows[index]); // first, because the panel can change the table's height
    const lowest = (index + 1) * ROW_PIXELS - viewPixels();
    const top = Math.min(index * ROW_PIXELS, Math.max(lowest, element.scrollTop * stretch()));
    element.scrollTop = top / stretch();
    draw();
  }

  return {
    element,
    /** `whenEmpty` is shown if there are no flows. */
    show(newFlows, whenEmpty) {
      flows = newFlows;
      rows = new Map();
      columns = COLUMNS.filter(([, [, , test]]) => !test || flows.some(test));
      for (const [at, header] of headers.entries()) header.hidden = !columns.includes(COLUMNS[at]);
      element.ariaRowCount = flows.length + 1;
      space.style.height = `${Math.min(flows.length * ROW_PIXELS, TALLEST_PIXELS)}px`;
      fill(nothing, !flows.length && whenEmpty);
      draw();
    },
    markSort({ by, descending }) {
      const order = descending ? "descending" : "ascending";
      for (const header of headers) header.ariaSort = header.dataset.name === by ? order : null;
    },
  };
}
