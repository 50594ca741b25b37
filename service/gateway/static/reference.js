// The API reference, drawn from openapi.json.

import { api } from "./api.js";
import { download, fill, h } from "./dom.js";
import { addTools } from "./tools.js";
import { action, loading, note, plainTable } from "./widgets.js";

const BOUNDS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };

const between = (parts, separator) =>
  parts.flatMap((part, at) => (at ? [separator, part] : [part]));

function type(schema = {}) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return h("a", { href: `#${name}` }, name);
  }
  if (schema.anyOf) return between(schema.anyOf.map(type), " | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.type === "array") return ["list of ", type(schema.items)];
  if (schema.additionalProperties?.constructor === Object)
    return ["map of ", type(schema.additionalProperties)];
  const bounds = Object.entries(BOUNDS)
    .filter(([key]) => key in schema)
    .map(([key, sign]) => ` ${sign} ${schema[key]}`);
  return (schema.format === "binary" ? "bytes" : (schema.type ?? "any")) + bounds.join(",");
}

function namesTable(title, rows) {
  const cells = ({ name, required, schema, description = schema.description }) => [
    [h("code", name), !required && h("small", " optional")],
    h("code", type(schema)),
    [
      description,
      schema.default != null && h("span.muted", ` Default: ${JSON.stringify(schema.default)}.`),
    ],
  ];
  return rows.length > 0 && plainTable([title, "Type", "Meaning"], rows.map(cells));
}

function fieldsTable({ properties = {}, required = [] }, title = "Field") {
  const rows = Object.entries(properties).map(([name, schema]) => ({
    name,
    schema,
    required: required.includes(name),
  }));
  return namesTable(title, rows);
}

function route(path, method, { description, parameters = [], requestBody, responses }) {
  const bodies = Object.entries(requestBody?.content ?? {}).map(
    ([kind, { schema }]) =>
      fieldsTable(schema, `Body, as ${kind}`) ||
      plainTable([`Body, as ${kind}`], [[h("code", type(schema))]]),
  );
  const replies = Object.entries(responses).map(([status, { description, content = {} }]) => [
    h("code", status),
    h(
      "code",
      Object.entries(content).map(([kind, { schema }]) =>
        kind.endsWith("json") ? type(schema) : kind,
      ),
    ),
    description,
  ]);
  const summary = h(
    "summary",
    h(`span.method.${method}`, method.toUpperCase()),
    h("code", path),
    h("span.muted", description),
  );
  return h(
    "details",
    summary,
    namesTable("Parameter", parameters),
    bodies,
    plainTable(["Reply", "Type", "Meaning"], replies),
  );
}

function page(openapi) {
  const routes = Object.entries(openapi.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => route(path, method, operation)),
  );
  const types = Object.entries(openapi.components.schemas).map(([name, schema]) =>
    h(
      "section.card",
      { id: name },
      h("header", h("h2", name), h("span.muted", schema.description)),
      fieldsTable(schema) || h("p.padded", h("code", type(schema))),
    ),
  );
  const save = () => download("openapi.json", new Blob([JSON.stringify(openapi, null, 2)]));
  const about = h(
    "p.muted",
    `Version ${openapi.info.version}. If the service has a token, send it as `,
    h("code", "Authorization: Bearer TOKEN"),
    ".",
  );
  return [
    h(
      ".heading",
      h(".title", h("h1", "HTTP API"), about),
      action("button", "Download openapi.json", save),
    ),
    h(".card", routes),
    h("h1", "Types"),
    types,
  ];
}

const view = h(".view.column", loading());
fill(document.getElementById("main"), view);
addTools();
fill(view, await api("openapi.json").then(page, (error) => note("bad", error.message)));
