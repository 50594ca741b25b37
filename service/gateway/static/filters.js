// The bar of filters above a capture's flows.

import { fill, h } from "./dom.js";
import { FILTERS, FilterError } from "./query.js";
import { formValues, setFormValues } from "./route.js";
import { searchBox, select, toolbar } from "./widgets.js";

const TIMES = "A UTC date or time, such as 2027-03-01 14:00";

/** `onChange` gets what the filters hold. */
export function filterBar(onChange) {
  const proto = select({ name: "proto", "aria-label": "Protocol" }, [["", "Any protocol"]]);
  const odd = h("input", { type: "checkbox", name: "odd", value: "true" });
  const faults = h(".faults", { role: "alert" });
  const form = toolbar(
    () => onChange(read()),
    searchBox("input.wide", "Search flows", { name: "text" }),
    searchBox("input", "Address or subnet", { name: "ip" }),
    searchBox("input", "Other end", { name: "peer" }),
    searchBox("input", "Domain", { name: "name" }),
    searchBox("input.narrow", "Port", { name: "port" }),
    searchBox("input", "From", { name: "since", title: TIMES }),
    searchBox("input", "Until", { name: "until", title: TIMES }),
    proto,
    h("label.check", odd, "Odd only"),
    faults,
  );
  let tests = [];

  function read() {
    const [values, messages] = [formValues(form), []];
    tests = Object.entries(FILTERS).flatMap(([name, makeTest]) => {
      form.elements[name].ariaInvalid = null;
      try {
        return values[name] ? [makeTest(values[name])] : [];
      } catch (error) {
        if (!(error instanceof FilterError)) throw error;
        form.elements[name].ariaInvalid = "true";
        messages.push(`${error.message} That filter is off.`);
        return [];
      }
    });
    fill(faults, messages.join(" "));
    return values;
  }

  function offer(names) {
    const known = [...proto.options].map((option) => option.value);
    for (const name of new Set(names)) {
      if (name && !known.includes(name)) proto.append(h("option", name));
    }
  }

  return {
    element: form,
    apply: (flows) => tests.reduce((kept, test) => kept.filter(test), flows),
    /** Offers what these flows can be filtered by, beside or in place of what it offers now. */
    learn(flows, afresh) {
      if (afresh) odd.disabled = !odd.checked;
      if (flows.some((flow) => flow.anomalous != null)) odd.disabled = false;
      offer(flows.flatMap((flow) => [flow.proto, flow.app_proto]));
    },
    restore(values) {
      offer([values.proto]);
      setFormValues(form, values);
      if (odd.checked) odd.disabled = false;
      read();
    },
  };
}
