// The server's API. The token lives in this tab alone, and never in a URL or a cookie.

const PATIENCE_MS = 15000;
// These fields hold what users stored, as opposed to the server's own numbers.
const STORED = ["content", "metadata", "value"];

export const session = { me: null, onEnded: () => {} };
export const token = () => sessionStorage.getItem("token");
export const setToken = (value) =>
  value ? sessionStorage.setItem("token", value) : sessionStorage.removeItem("token");

export const scopeOf = ({ user, agent, conversation }) => ({ user, agent, conversation });
export const mayWrite = () => session.me.rights !== "read";

export function segment(text) {
  // A browser takes these two for steps in the path, however they are encoded.
  if (text === "." || text === "..") {
    throw new Error(`a browser cannot ask for "${text}"; use the command line`);
  }
  return encodeURIComponent(text);
}

export const queryOf = (fields) =>
  new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null)).toString();

// `body` is JSON text. `tag` names the version that an action is about, as the visitor saw it.
export async function send(method, path, query = {}, { body, tag, signal } = {}) {
  const headers = {
    Authorization: `Bearer ${token()}`,
    "Content-Type": "application/json",
    Prefer: "turns",
    ...(tag && { "If-Match": `"${tag}"` }),
  };
  let response;
  try {
    const request = { method, headers, body, signal: signal ?? AbortSignal.timeout(PATIENCE_MS) };
    response = await fetch(`v1/${path}?${queryOf(query)}`, request);
  } catch (error) {
    const cause = error.name === "TimeoutError" ? "does not answer" : "cannot be reached";
    throw new Error(`the server ${cause}; check that it is still running`);
  }
  if (response.ok) return response;
  const unexplained = { detail: `the server answered ${response.status}` };
  const problem = await response.json().catch(() => unexplained);
  if (response.status === 401 && session.me) session.onEnded(problem.detail);
  throw Object.assign(new Error(problem.detail), { code: problem.code });
}

export async function call(method, path, query, options) {
  const text = await (await send(method, path, query, options)).text();
  return withExactValues(JSON.parse(text), JSON.parse(text, keepingSpelling));
}

export const get = (path, query) => call("GET", path, query);
export const post = (path, query, body) =>
  call("POST", path, query, { body: JSON.stringify(body) });

// JavaScript would round a long integer and turn 10.0 into 10, and a revision would store that.
function keepingSpelling(_, value, context) {
  const isAltered = typeof value === "number" && context && String(value) !== context.source;
  return isAltered ? JSON.rawJSON(context.source) : value;
}

function withExactValues(plain, exact) {
  if (plain && typeof plain === "object") {
    for (const key of Object.keys(plain)) {
      plain[key] = STORED.includes(key) ? exact[key] : withExactValues(plain[key], exact[key]);
    }
  }
  return plain;
}

export async function unless(codes, asking) {
  try {
    return await asking;
  } catch (error) {
    if (codes.includes(error.code)) return null;
    throw error;
  }
}

export async function redeem(code) {
  const headers = { Authorization: `Bearer ${code}` };
  return (await (await fetch("ui/session", { method: "POST", headers })).json()).token;
}
