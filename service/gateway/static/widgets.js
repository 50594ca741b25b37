// The small parts that every view is made of.

import { h, svg } from "./dom.js";

const TOAST_MS = 4000;
const ERROR_TOAST_MS = 10_000;
const ICONS = {
  close: "M6 6l12 12M18 6L6 18",
  theme: "M20 14.5A8.5 8.5 0 1 1 9.5 4 6.7 6.7 0 0 0 20 14.5z",
  upload: "M12 16V4M7 9l5-5 5 5M4 15v3a2 2 0 0 0 2 2h12a2 2 0 0 0 2-2v-3",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

export const iconButton = (name, label, onclick) =>
  h(
    "button.quiet.square",
    { type: "button", "aria-label": label, title: label, onclick },
    icon(name),
  );

/** `tone` is "good", "warn", "bad", "info" or "plain". */
export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const note = (tone, ...text) =>
  h(`.note.${tone}`, { role: tone === "bad" && "alert" }, text);
export const empty = (title, ...text) => h(".empty", h("strong", title), h("p", text));
export const loading = (text = "Loading") => h(".loading", { role: "status" }, text);
export const field = (label, control, hint) =>
  h("label.field", h("span", label), control, hint && h("small", hint));

export const card = (title, extra, ...body) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), extra), body);

export const stat = (label, value, detail) =>
  h(".stat", h("span", label), h("strong", value), h("small", detail));

/** Names and values, leaving out the rows that have no value. */
export const facts = (rows) =>
  h(
    "dl.facts",
    rows.filter((row) => row[1] || row[1] === 0).map(([k, v]) => [h("dt", k), h("dd", v)]),
  );

export const list = (selector, items) =>
  h(
    selector,
    items.map((item) => h("li", item)),
  );

/** `options` are [value, text] pairs. */
export const select = (attributes, options) =>
  h(
    "select",
    attributes,
    options.map(([value, text]) => h("option", { value }, text)),
  );

export const searchBox = (selector, label, attributes) =>
  h(selector, {
    type: "search",
    "aria-label": label,
    placeholder: label,
    spellcheck: "false",
    ...attributes,
  });

export const toolbar = (oninput, ...controls) =>
  h(
    "form.toolbar",
    { role: "search", oninput, onsubmit: (event) => event.preventDefault() },
    controls,
  );

/**
 * Does `work`, and tells the user if it fails. Meanwhile the control is disabled, though not by
 * `disabled`, which would take the focus from it.
 */
async function attempt(control, work) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true";
  try {
    await work();
  } catch (error) {
    toast(error.message, "bad");
  } finally {
    control.ariaDisabled = null;
  }
}

export function action(selector, label, work, attributes = {}) {
  const onclick = () => attempt(button, work);
  const button = h(selector, { type: "button", "data-key": label, onclick, ...attributes }, label);
  return button;
}

const toasts = document.body.appendChild(h(".toasts", { role: "status" }));

export function toast(text, tone = "plain") {
  const element = toasts.appendChild(h(`.toast.${tone}`, text));
  setTimeout(() => element.remove(), tone === "bad" ? ERROR_TOAST_MS : TOAST_MS);
}

/** Copies a selection, because a page on plain http has no clipboard API. */
export function copyable(text, label) {
  const code = h("code", text);
  const copy = () => {
    getSelection().selectAllChildren(code);
    toast(document.execCommand("copy") ? "Copied" : "Selected: now copy it with the keyboard");
  };
  return h(".copyable", code, action("button", "Copy", copy, { "aria-label": `Copy ${label}` }));
}

export function plainTable(titles, rows) {
  const cellsOf = (tag, contents) =>
    contents.map((content, at) => h(tag, { "data-title": titles[at] }, h("div", content)));
  const head = h("tr", cellsOf("th", titles));
  const body = rows.map((cells) => h("tr", cellsOf("td", cells)));
  return h(".sideways", h("table", h("thead", head), h("tbody", body)));
}
