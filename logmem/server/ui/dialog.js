// Asking before an action. An error is shown in the dialog, so that nothing typed there is lost.

import { announce, button, el, failure, quiet, redraw } from "./dom.js";

// `describe` gives the dialog's body. The action is offered only once that has arrived.
export function confirm({ verb, subject, describe, act, done, isSafe = false }) {
  const [body, errors] = [el("div.cards", {}, quiet("Loading…")), el("div")];
  const yes = el(isSafe ? "button.primary" : "button.danger", { disabled: true }, verb);

  async function onsubmit(event) {
    event.preventDefault();
    yes.disabled = true;
    try {
      await act();
      dialog.close();
      announce(done);
      dispatchEvent(new Event("refresh"));
    } catch (error) {
      redraw(errors, failure(error), error.shown);
    }
    yes.disabled = false;
  }

  async function fill() {
    try {
      redraw(body, await describe());
      yes.disabled = false;
      body.querySelector("textarea")?.focus();
    } catch (error) {
      redraw(body, failure(error, fill));
    }
  }

  const cancel = button("Cancel", () => dialog.close(), { autofocus: true });
  const title = el("h2", { id: "question" }, `${verb} `, subject, "?");
  const dialog = el(
    "dialog",
    { "aria-labelledby": "question", onclose: () => dialog.remove() },
    el("form", { onsubmit }, title, body, errors, el("div.row.end", {}, cancel, yes)),
  );
  document.body.append(dialog);
  dialog.showModal();
  fill();
}

export function checkbox(label) {
  const input = el("input", { type: "checkbox" });
  return [input, el("label.row", {}, input, label)];
}
