// Showing what is stored: a text, a JSON value, bytes, or a turn of chat with its tool traffic.

import { button, counted, el, name, quiet } from "./dom.js";

const LONGEST_SHOWN = 2000;

export const pretty = (value) =>
  typeof value === "string" ? value : JSON.stringify(value, null, 2);

export function storedValue(value, base64, passage) {
  if (base64 != null) return quiet(counted((base64.replace(/=/g, "").length * 3) >> 2, "byte"));
  return clipped(typeof value === "string" ? "p.content" : "pre.content", pretty(value), passage);
}

// The server reads each provider's messages, and sends them as a `turn`.
export function contentOf({ content, content_base64: base64, passage, turn }) {
  if (!turn) return storedValue(content, base64, passage);
  const tool = (label) => (text) => el("div.tool", {}, quiet(label), clipped("pre.content", text));
  const isBlank = !(turn.text || turn.calls.length || turn.results.length);
  return el(
    "div.turn",
    {},
    el("p.speaker", {}, name(turn.speaker), turn.name && [" · ", name(turn.name)]),
    turn.text && clipped("p.content", turn.text, passage),
    turn.calls.map(tool("Calls")),
    turn.results.map(tool("Result")),
    isBlank && quiet("It has no text. The details show all that is stored."),
  );
}

function clipped(spec, text, passage) {
  if (text.length <= LONGEST_SHOWN) return el(spec, { dir: "auto" }, text);
  const part = passage ? `…${passage}…` : `${text.slice(0, LONGEST_SHOWN)}…`;
  const shown = el(spec, { dir: "auto", tabindex: -1 }, part);
  const all = button(`Show all ${counted(text.length, "character")}`, () => {
    shown.textContent = text;
    shown.focus({ preventScroll: true });
    all.remove();
  });
  return el("div", {}, shown, all);
}
