// A flow's packets as hex, each byte coloured by how odd its field is.

import { fill, h } from "./dom.js";
import { count } from "./format.js";

const ROW_BYTES = 16;
const LEADING_BYTES = 64; // always shown; later rows only if they have heat
// Heat is a share of the flow's oddest field, or of this much, so that a normal flow stays cool.
const LEAST_FULL_HEAT = 4;
const STEPS = [0.1, 0.25, 0.5, 0.75];
const HINT = "Point at a byte to name its field.";

const hex = (number, digits) => number.toString(16).padStart(digits, "0");
const letter = (byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : "·");

export function heatMap(packets) {
  const every = packets.flatMap((packet) => packet.fields.map((field) => field.oddness));
  const full = Math.max(LEAST_FULL_HEAT, ...every);
  const level = (field) => STEPS.filter((step) => step <= field.oddness / full).length;
  const readout = h("span.readout", HINT);
  const swatches = [0, 1, 2, 3, 4].map((heat) => h("i", { "data-heat": heat }));
  const key = h(".heat-key", readout, h("span.swatches", "usual", swatches, "odd"));
  return [every.length > 0 && key, packets.map((packet) => packetMap(packet, level, readout))];
}

function packetMap(packet, level, readout) {
  const bytes = (packet.bytes.match(/../g) ?? []).map((digits) => parseInt(digits, 16));
  const covering = (at) => packet.fields.filter((field) => field.start <= at && at < field.stop);
  const fields = bytes.map((_, at) => covering(at)); // the oddest come first
  const heat = fields.map(([oddest]) => (oddest ? level(oddest) : 0));
  const dump = h(".dump", { onmouseover: point, onmouseleave: () => light(null, HINT) });

  function light(name, text) {
    readout.textContent = text;
    for (const cell of dump.querySelectorAll("[data-at]")) {
      cell.classList.toggle(
        "lit",
        fields[cell.dataset.at].some(({ field }) => field === name),
      );
    }
  }

  function point({ target }) {
    const { at } = target.dataset;
    if (!at) return;
    const names = [...new Set(fields[at].map(({ field }) => field))];
    light(names[0], `Byte ${at}: ${names.join(", ") || "not read by the model"}`);
  }

  function cell(at, text) {
    return h("span", { "data-at": at, "data-heat": fields[at].length > 0 && heat[at] }, text);
  }

  function row(start) {
    const part = bytes.slice(start, start + ROW_BYTES);
    const digits = part.map((byte, at) => cell(start + at, hex(byte, 2)));
    const letters = part.map((byte, at) => cell(start + at, letter(byte)));
    return h(
      ".dump-row",
      h("span.offset", hex(start, 4)),
      h(".digits", digits),
      h(".letters", letters),
    );
  }

  function chip(field) {
    const show = () => light(field.field, `${field.field}: oddness ${field.oddness.toFixed(1)}`);
    const hide = () => light(null, HINT);
    const events = { onmouseenter: show, onfocus: show, onmouseleave: hide, onblur: hide };
    return h("span.chip", { "data-heat": level(field), tabindex: 0, ...events }, field.field);
  }

  const starts = bytes.map((_, at) => at).filter((at) => at % ROW_BYTES === 0);
  const warm = starts.filter(
    (at) => at < LEADING_BYTES || heat.slice(at, at + ROW_BYTES).some(Boolean),
  );
  const showAll = () => fill(dump, starts.map(row));
  const more = h("button.link", { onclick: showAll }, `Show all ${bytes.length} kept bytes`);
  fill(dump, warm.map(row), warm.length < starts.length && more);

  const odd = packet.fields.filter(level);
  const chips = odd.filter((one, at) => odd.findIndex(({ field }) => field === one.field) === at);
  const about = `${packet.from === "client" ? "→" : "←"} from the ${packet.from}, ${count(packet.length)} bytes`;
  const title = h(
    "header",
    h("b", `Packet ${packet.packet}`),
    h("span.muted", about),
    chips.length > 0 && h(".chips", chips.map(chip)),
  );
  return h(".packet", { "data-packet": packet.packet }, title, dump);
}
