// Signing in: by the one-time code in the link that `logmem ui` prints, or by a token.

import { get, redeem, session, setToken, token } from "./api.js";
import { el, failure, redraw } from "./dom.js";
import { here } from "./place.js";
import { shell } from "./shell.js";

const page = document.getElementById("page");
let visit = new AbortController();

function askForToken(problem) {
  visit.abort();
  session.me = null;
  document.querySelector("dialog")?.close();
  const input = el("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    enter();
  };
  const advice = [
    "Make one with ",
    el("code", {}, "logmem token create"),
    ", or open the link that ",
    el("code", {}, "logmem ui"),
    " prints.",
  ];
  const form = el(
    "form",
    { onsubmit },
    el("label", {}, "Token", input),
    el("button.primary", {}, "Sign in"),
  );
  redraw(
    page,
    el(
      "main.signin.card",
      {},
      el("h1", {}, "logmem"),
      problem && failure(problem),
      form,
      el("p.quiet", {}, advice),
    ),
  );
  input.focus();
}

// The address goes too, since it names a scope that the next token may not have.
function signOut(problem) {
  if (session.me) history.replaceState(null, "", location.pathname);
  setToken(null);
  askForToken(problem);
}

async function enter() {
  try {
    session.me = await get("me");
  } catch (error) {
    return error.code === "unauthorized" ? signOut(error) : askForToken(error);
  }
  visit.abort();
  visit = new AbortController();
  redraw(
    page,
    shell(visit.signal, () => signOut()),
  );
}

async function start() {
  const { code } = here();
  if (code) {
    history.replaceState(null, "", location.pathname);
    const redeemed = await redeem(code);
    if (!redeemed && !token())
      return askForToken(new Error("that link has been used; run logmem ui again for a new one"));
    if (redeemed) setToken(redeemed);
  }
  return token() ? enter() : askForToken();
}

session.onEnded = (detail) => signOut(new Error(detail));
addEventListener("hashchange", () => here().code && start());
start();
