// Revising, retiring and forgetting. Each asks first, and says what will follow.

import { call, parse, scopeOf, segment } from "./api.js";
import { announce, button, content, el, failure, name, pretty } from "./dom.js";
import { go } from "./place.js";

function confirm(verb, subject, body, done, act) {
  const errors = el("div");
  const yes = el(verb === "Revise" ? "button.primary" : "button.danger", {}, verb);
  async function onsubmit(event) {
    event.preventDefault();
    yes.disabled = true;
    try {
      await act();
      dialog.close();
      announce(done);
      go({});
    } catch (error) {
      errors.replaceChildren(failure(error));
    }
    yes.disabled = false;
  }
  const cancel = button("Cancel", () => dialog.close(), { autofocus: verb !== "Revise" });
  const title = el("h2", { id: "question" }, `${verb} `, subject, "?");
  const dialog = el(
    "dialog",
    { "aria-labelledby": "question", onclose: () => dialog.remove() },
    el("form", { onsubmit }, title, body, errors, el("div.row.end", {}, cancel, yes)),
  );
  document.body.append(dialog);
  dialog.showModal();
}

export function revise(item) {
  const isText = typeof item.content === "string";
  const text = el("textarea", { rows: 8, dir: "auto", value: pretty(item.content) });
  const body = [
    el("p", {}, "It keeps its id, time and feedback. The next purge erases the old text."),
    el("label", {}, isText ? "Text" : "JSON", text),
  ];
  confirm("Revise", "this memory", body, "Revised.", () =>
    call("PATCH", `memories/${segment(item.id)}`, scopeOf(item), { content: isText ? text.value : parse(text.value) }),
  );
}

export function retire(item) {
  const body = el("p", {}, "From now on nothing is true of this key. Its versions stay in the timeline.");
  confirm("Retire", name(item.key), body, "Retired.", () =>
    call("POST", `facts/${segment(item.key)}/retire`, scopeOf(item), {}),
  );
}

export function forget(item) {
  const earlier = item.key != null && " An earlier version may then be current again.";
  const body = [
    el("blockquote", {}, content(item.content, item.content_base64)),
    el("p", {}, "Whatever was derived from it goes too, and this cannot be undone.", earlier),
  ];
  confirm("Forget", "this memory", body, "Forgotten.", () =>
    call("DELETE", `memories/${segment(item.id)}`, scopeOf(item)),
  );
}

export function forgetKey(key, scope) {
  const body = el("p", {}, "Its value and its history go, and this cannot be undone.");
  confirm("Forget", name(key), body, "Forgotten.", () => call("DELETE", `state/${segment(key)}`, scope));
}
