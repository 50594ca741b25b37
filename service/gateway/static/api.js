// Calling the gateway. Paths are relative, so a proxy may serve it under any prefix.

import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { withQuery } from "./route.js";
import { field } from "./widgets.js";

// Kept for this tab alone, and sent only as a header.
const TOKEN = "oddflow-token";

// How the gateway words a value of the wrong form, which is meant for programmers.
const INVALID = /^(?:\w+\.)?(\w+)\S*: (?:Input|String) should /;
const VALUES = { id: "an incident's ID", port: "a port", dest_port: "a port", ip: "an address" };

/** oddflow prints a link that has the token. It must not stay in the address or the history. */
function takeToken() {
  const [, token] = /^#token=(.*)/.exec(location.hash) ?? [];
  if (!token) return;
  sessionStorage.setItem(TOKEN, new URLSearchParams(`=${token.replaceAll("+", "%2B")}`).get(""));
  history.replaceState(null, "", location.pathname);
  return true;
}

takeToken();
addEventListener("hashchange", () => takeToken() && location.reload());

class ApiError extends Error {
  /** `status` is 0 if no reply came. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));

export function signOut() {
  sessionStorage.removeItem(TOKEN);
  location.reload();
}

let signingIn = null;
export const isSigningIn = () => Boolean(signingIn);

function signIn() {
  const input = h("input", {
    name: "token",
    type: "password",
    autocomplete: "current-password",
    required: true,
    pattern: "[ -~]+",
  });
  signingIn ??= ask({
    title: "Sign in to oddflow",
    body: field(
      "Token",
      input,
      "It is in the link that oddflow printed when it started, or in ODDFLOW_TOKEN. Only this tab remembers it.",
    ),
    confirm: "Sign in",
    required: true,
    async submit({ token }) {
      const reply = await send("openapi.json", {}, token.trim());
      if (reply.status === 401) throw new Error("That is not this gateway's token.");
      sessionStorage.setItem(TOKEN, token.trim());
      dispatchEvent(new Event("signedin"));
    },
  }).finally(() => (signingIn = null));
  return signingIn;
}

function broken(error) {
  throw error.name === "AbortError" ? error : new ApiError(0, "The gateway does not answer.");
}

function send(path, { query, json, ...options }, token) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (json) {
    headers["Content-Type"] = "application/json";
    options.body = JSON.stringify(json);
  }
  return fetch(withQuery(path, query), { ...options, headers }).catch(broken);
}

function inPlainWords(detail = "") {
  const [, name] = INVALID.exec(detail) ?? [];
  return name ? `That is not ${VALUES[name] ?? `a valid ${name.replaceAll("_", " ")}`}.` : detail;
}

/** Takes fetch's options, and `query` and `json`. Asks for the token when it is needed. */
export async function request(path, options = {}) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const reply = await send(path, options, token);
    if (reply.ok) return reply;
    if (reply.status !== 401) {
      // A proxy's errors are not JSON.
      const problem = await reply.json().catch(() => ({}));
      throw new ApiError(
        reply.status,
        inPlainWords(problem.detail) || `The gateway answered ${reply.status}.`,
      );
    }
    if (token === sessionStorage.getItem(TOKEN)) await signIn();
  }
}

export async function api(path, options) {
  const reply = await request(path, options);
  return reply.status === 204 ? null : reply.json().catch(broken);
}
