// Starts Swagger UI. Paths are relative, so a proxy may serve it under any prefix.

const TOKEN = "oddflow-token"; // the console's, if it ran in this tab
const form = document.querySelector("form");
const problem = document.querySelector("[role=alert]");

/** Swagger UI's own Markdown goes through innerHTML, which the content security policy forbids. */
function plainMarkdown({ React: { createElement: h } }) {
  const part = (text, at) => (at % 2 ? h("code", null, text) : text);
  const paragraph = (text) => h("p", null, ...text.split("`").map(part));
  const Markdown = ({ source }) =>
    h("div", { className: "renderedMarkdown" }, ...(source ?? "").split("\n\n").map(paragraph));
  return { components: { Markdown }, wrapComponents: { Markdown: () => Markdown } };
}

async function show(token) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch("openapi.json", { headers }).catch(() => Response.error());
  form.hidden = reply.status !== 401;
  if (!reply.ok) {
    const refused = token ? "That is not this gateway's token." : "";
    problem.textContent = form.hidden ? "The gateway does not answer." : refused;
    return;
  }
  problem.textContent = "";
  const ui = SwaggerUIBundle({
    domNode: document.querySelector("main"),
    spec: { ...(await reply.json()), servers: [{ url: new URL(".", location).href }] },
    plugins: [plainMarkdown],
    validatorUrl: null,
  });
  if (token) {
    sessionStorage.setItem(TOKEN, token);
    ui.preauthorizeApiKey("token", token);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  show(form.elements.token.value.trim());
});
show(sessionStorage.getItem(TOKEN));
