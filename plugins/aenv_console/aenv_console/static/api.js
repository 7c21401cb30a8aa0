// Calls to the server. The key lives in this module alone: a cookie or storage could be read by
// a sandbox's page on the same host.

let key = "";

export function useKey(text) {
  key = text;
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, options) {
  let reply;
  try {
    const headers = { "x-api-key": key };
    reply = await fetch(`/console/${path}`, { headers, redirect: "error", ...options });
  } catch {
    throw new Refusal(0, "the server cannot be reached");
  }
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  throw new Refusal(reply.status, body.message ?? `the server answered ${reply.status}`);
}

export async function read(parts, query, signal) {
  const path = parts.map(encodeURIComponent).join("/");
  return (await call(`api/${path}?${new URLSearchParams(query)}`, { signal })).json();
}
