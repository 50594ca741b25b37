// Making elements. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";

/** h("a.button.quiet", { href, onclick }, ...children). The attributes are optional. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return dress(document.createElement(tag || "div"), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return dress(document.createElementNS(SVG, tag), classes, rest);
}

function dress(element, classes, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== false && value != null)
      element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

/** Replaces the children. Lists are flattened, and false, null and undefined left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((c) => c !== false && c != null));
  return element;
}

const PRESSED_MS = 50;
const drawn = new WeakMap();
const wanted = new WeakMap();

/**
 * Fills `element` with `draw(data)`, unless it shows that already: a refresh must not end a
 * selection of text. Focus returns to the control that has the same `data-key`.
 */
export function redraw(element, data, draw) {
  const text = JSON.stringify([data]);
  wanted.set(element, [data, draw]);
  if (drawn.get(element) === text) return;
  if (element.matches(":active")) {
    // A button that is replaced between its press and its release loses the click.
    setTimeout(() => redraw(element, ...wanted.get(element)), PRESSED_MS);
    return;
  }
  drawn.set(element, text);
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(element, draw(data));
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

export function download(name, blob) {
  const url = URL.createObjectURL(blob);
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
