// The bar of filters above a capture's flows.

import { fill, h } from "./dom.js";
import { FILTERS, FilterError } from "./query.js";
import { searchBox, toolbar } from "./widgets.js";

export function filterBar(onChange, ...extras) {
  const controls = {
    text: searchBox("input.wide", "Search flows"),
    address: searchBox("input", "Address or subnet"),
    port: searchBox("input.narrow", "Port"),
    proto: h("select", { "aria-label": "Protocol" }, h("option", { value: "" }, "Any protocol")),
    odd: h("input", { type: "checkbox" }),
  };
  const { text, address, port, proto, odd } = controls;
  const faults = h(".faults", { role: "alert" });
  let tests = [];

  function read() {
    const messages = [];
    tests = Object.entries(FILTERS).flatMap(([name, makeTest]) => {
      const control = controls[name];
      const value = control === odd ? odd.checked : control.value.trim();
      control.ariaInvalid = null;
      try {
        return value ? [makeTest(value)] : [];
      } catch (error) {
        if (!(error instanceof FilterError)) throw error;
        control.ariaInvalid = "true";
        messages.push(`${error.message} That filter is off.`);
        return [];
      }
    });
    fill(faults, messages.join(" "));
  }

  function oninput() {
    read();
    onChange();
  }

  const form = toolbar(
    oninput,
    text,
    address,
    port,
    proto,
    h("label.check", odd, "Odd only"),
    extras,
    faults,
  );

  return {
    element: form,
    apply: (flows) => tests.reduce((kept, test) => kept.filter(test), flows),
    /** Offers what these flows can be filtered by. */
    learn(flows, judged) {
      const known = [...proto.options].map((option) => option.value);
      for (const name of new Set(flows.map((flow) => flow.proto))) {
        if (!known.includes(name)) proto.append(h("option", name));
      }
      odd.disabled = !judged;
    },
    reset() {
      form.reset();
      proto.length = 1;
      read();
    },
  };
}
