// A form of filters for the gateway, with its pager. Both are kept in the page's address.

import { h, redraw } from "./dom.js";
import { count } from "./format.js";
import { formValues, keepQuery, setFormValues } from "./route.js";
import { action, searchBox, toolbar } from "./widgets.js";

const TYPING_MS = 300;
const TIMES = "A UTC date or time, such as 2027-03-01 14:00, or a time ago, such as 24h";

export const timeBoxes = () => [
  searchBox("input", "From", { name: "since", placeholder: "From: date or 24h", title: TIMES }),
  searchBox("input", "Until", { name: "until", title: TIMES }),
];

/** `onChange` is called when `query()` has changed. */
export function searchForm(pageSize, onChange, ...controls) {
  const pager = h(".pager.row");
  const form = toolbar(oninput, controls);
  let offset = 0;
  let typing;

  function oninput() {
    clearTimeout(typing);
    typing = setTimeout(() => turnTo(0), TYPING_MS);
  }

  function turnTo(first) {
    offset = first;
    keepQuery({ ...formValues(form), offset: offset || null });
    form.nextSibling.scrollTop = 0;
    return onChange();
  }

  function showPage(length, total) {
    if (offset && total && !length) return void turnTo(0);
    const last = offset + length;
    const previous = Math.max(0, offset - pageSize);
    redraw(
      pager,
      [offset, last, total],
      () =>
        total > 0 && [
          h("span.muted.grow", `${count(offset + 1)} to ${count(last)} of ${count(total)}`),
          action("button", "Previous", () => turnTo(previous), { disabled: !offset }),
          action("button", "Next", () => turnTo(last), { disabled: last >= total }),
        ],
    );
  }

  return {
    form,
    pager,
    showPage,
    query: () => ({ ...formValues(form), limit: pageSize, offset }),
    isFiltered: () => Object.values(formValues(form)).some(Boolean),
    restore(query) {
      setFormValues(form, query);
      offset = Math.max(0, parseInt(query.offset, 10) || 0);
    },
    stop: () => clearTimeout(typing),
  };
}

/** The `start` and `stop` of a view whose `updates` follow a search form. */
export const searching = (search, updates, onStart) => ({
  start({ query }) {
    search.restore(query);
    onStart?.();
    updates.start();
  },
  stop() {
    search.stop();
    updates.stop();
  },
});
