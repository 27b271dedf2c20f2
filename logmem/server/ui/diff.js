// What changed between two values of a named key, field by field.

import { el, name, quiet } from "./dom.js";

const MOST_DIFFERENCES = 50;
const LONGEST_VALUE = 300;
const CONTEXT = 40;

function shapeOf(value) {
  if (Array.isArray(value)) return "list";
  return value && typeof value === "object" && !JSON.isRawJSON?.(value) ? "object" : null;
}

const member = (value, key) => (Object.hasOwn(value, key) ? value[key] : undefined);

function* differences(before, after, path) {
  if (shapeOf(before) && shapeOf(before) === shapeOf(after)) {
    for (const key of new Set([...Object.keys(before), ...Object.keys(after)])) {
      yield* differences(member(before, key), member(after, key), [...path, key]);
    }
    return;
  }
  const [old, young] = [JSON.stringify(before), JSON.stringify(after)];
  if (old === young) return;
  if (old !== undefined) yield ["del", "−", path, changedPart(old, young)];
  if (young !== undefined) yield ["ins", "+", path, changedPart(young, old)];
}

// Of a long text, the part from its first difference to its last, with a little on either side.
function changedPart(text, other = "") {
  if (text.length <= LONGEST_VALUE) return text;
  const shortest = Math.min(text.length, other.length);
  let [head, tail] = [0, 0];
  while (head < shortest && text[head] === other[head]) head++;
  while (tail < shortest - head && text.at(-1 - tail) === other.at(-1 - tail)) tail++;
  const [start, end] = [Math.max(head - CONTEXT, 0), text.length - Math.max(tail - CONTEXT, 0)];
  const part = text.slice(start, end);
  const half = LONGEST_VALUE / 2;
  const shown =
    part.length > LONGEST_VALUE ? `${part.slice(0, half)} … ${part.slice(-half)}` : part;
  return `${start > 0 ? "…" : ""}${shown}${end < text.length ? "…" : ""}`;
}

export function difference(before, after) {
  const lines = [];
  for (const [tag, sign, path, text] of differences(before, after, [])) {
    if (lines.length === MOST_DIFFERENCES) return el("div.diff", {}, lines, quiet("And more."));
    lines.push(
      el(tag, {}, `${sign} `, path.length > 0 && [name(path.join(".")), ": "], name(text)),
    );
  }
  if (lines.length) return el("div.diff", {}, lines);
  return quiet("Nothing to show: it is the same, or has been forgotten.");
}
