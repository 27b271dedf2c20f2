// The server's API. The token lives in this tab alone, and never in a URL or a cookie.

const RETRY_MS = 2000;

export const session = { me: null, onEnded: () => {} };
export const token = () => sessionStorage.getItem("token");
export const setToken = (value) =>
  value ? sessionStorage.setItem("token", value) : sessionStorage.removeItem("token");

export const scopeOf = ({ user, agent, conversation }) => ({ user, agent, conversation });
export const mayWrite = () => session.me.rights !== "read";

export function segment(text) {
  // A browser takes these two for steps in the path, however they are encoded.
  if (text === "." || text === "..") throw new Error(`a browser cannot ask for "${text}"; use the command line`);
  return encodeURIComponent(text);
}

export const queryOf = (fields) =>
  new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null)).toString();

async function send(method, path, query, body, signal) {
  const headers = { Authorization: `Bearer ${token()}`, "Content-Type": "application/json" };
  let response;
  try {
    response = await fetch(`v1/${path}?${queryOf(query)}`, { method, headers, body, signal });
  } catch {
    throw new Error("the server cannot be reached; check that it is still running");
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `the server answered ${response.status}` }));
  if (response.status === 401 && session.me) session.onEnded(problem.detail);
  throw Object.assign(new Error(problem.detail), { code: problem.code });
}

// An integer past 2^53 keeps its digits, so that showing or revising a value does not round it.
const exactly = (_, value, context) =>
  typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && context
    ? JSON.rawJSON(context.source)
    : value;
export const parse = (text) => JSON.parse(text, exactly);

export async function call(method, path, query = {}, body = undefined) {
  return parse(await (await send(method, path, query, JSON.stringify(body))).text());
}

export const get = (path, query) => call("GET", path, query);

export async function orNull(asking) {
  try {
    return await asking;
  } catch (error) {
    if (error.code === "not_found") return null;
    throw error;
  }
}

export async function redeem(code) {
  const response = await fetch("ui/session", { method: "POST", headers: { Authorization: `Bearer ${code}` } });
  return (await response.json()).token;
}

// EventSource cannot send a token. Any change redraws from the API, so events need no parsing.
export async function watch(scope, signal, onChange, onState) {
  while (!signal.aborted) {
    try {
      const response = await send("GET", "watch", scope, undefined, signal);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      onState(true);
      for (let read; !(read = await reader.read()).done; ) {
        if (read.value !== ": heartbeat\n\n") onChange();
      }
    } catch {
      // Whatever cut the stream, the remedy is to try again.
    }
    if (signal.aborted) return;
    onState(false);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}
