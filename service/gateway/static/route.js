// The page's own addresses, such as #/incidents/7 and #/flows?port=53.

export function withQuery(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const href = (path, query) => withQuery(`#/${path}`, query);

export function currentRoute() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  return { parts: path.split("/"), query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Puts a view's filters in the address, so that they outlast a reload and can be shared. */
export function keepQuery(query) {
  history.replaceState(null, "", href(currentRoute().parts.join("/"), query));
}

export const formValues = (form) =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));

export function setFormValues(form, values) {
  for (const control of form.querySelectorAll("[name]")) {
    if (control.type === "checkbox") control.checked = values[control.name] === control.value;
    else control.value = values[control.name] ?? "";
  }
}
