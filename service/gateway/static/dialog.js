// A modal form. It stays open, with the error, until `submit` succeeds.

import { fill, h } from "./dom.js";
import { note } from "./widgets.js";

/** Resolves to true once submitted, or to false if cancelled. */
export function ask({ title, body, confirm, submit = () => {}, required = false }) {
  return new Promise((resolve) => {
    const fault = h("div");
    const button = h("button.primary", confirm);
    const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
    let done = false;

    async function onsubmit(event) {
      event.preventDefault();
      button.disabled = true;
      try {
        await submit(Object.fromEntries(new FormData(form)));
        done = true;
        dialog.close();
      } catch (error) {
        fill(fault, note("bad", error.message));
      }
      button.disabled = false;
    }

    function onclose() {
      if (required && !done) return dialog.showModal();
      dialog.remove();
      resolve(done);
    }

    const footer = h("footer.row", !required && cancel, button);
    const form = h("form.stack", { onsubmit }, h("h2", title), body, fault, footer);
    const dialog = h("dialog", { onclose, "aria-label": title }, form);
    document.body.appendChild(dialog).showModal();
  });
}
