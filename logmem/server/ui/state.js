// Named state: a scope's keys, and one key's history as differences.

import { forgetKey } from "./actions.js";
import { get, mayWrite, scopeOf, segment } from "./api.js";
import { button, content, el, empty, lookUp, name, when } from "./dom.js";
import { pages } from "./memories.js";
import { go, link } from "./place.js";

const PAGE = 25;
const CHANGES = 200;
const MOST_DIFFERENCES = 50;
const LONGEST_VALUE = 300;

export async function state(place) {
  if (place.key) return history(place);
  const { entries } = await get("state", { ...scopeOf(place), prefix: place.q, after: place.page, limit: PAGE });
  const row = (entry) =>
    el(
      "li.card",
      {},
      el("div.title", {}, link({ key: entry.key, page: null }, { "data-id": `key ${entry.key}` }, name(entry.key)), when(entry.at)),
      place.at && new Date(entry.at) > new Date(place.at)
        ? el("p.quiet", {}, "It has changed since that time. Its history has the value then.")
        : content(entry.value, entry.value_base64),
    );
  return [
    lookUp("Keys that begin with", place.q, (q) => go({ q, page: null })),
    entries.length
      ? el("ol.cards", {}, entries.map(row))
      : empty("No keys", "A key belongs to the exact scope that wrote it. Choose its user, agent and conversation."),
    pages(place, entries.length === PAGE && entries.at(-1).key),
  ];
}

async function history(place) {
  const { changes } = await get(`history/${segment(place.key)}`, { ...scopeOf(place), limit: CHANGES + 1 });
  const valueOf = (change) => {
    if (!change || change.redacted || change.type === "unset") return undefined;
    return change.value_base64 == null ? change.value : `base 64: ${change.value_base64}`;
  };
  const isCut = changes.length > CHANGES;
  const steps = changes
    .map((change, index) => ({ change, before: valueOf(changes[index - 1]) }))
    .slice(isCut ? 1 : 0)
    .filter(({ change }) => !place.at || new Date(change.time) <= new Date(place.at));
  const step = ({ change, before }) =>
    el("li.card", {}, el("p.about", {}, when(change.time), el("span", {}, change.cause ?? change.type)), difference(before, valueOf(change)));
  const last = valueOf(steps.at(-1)?.change);
  const mayForget = mayWrite() && valueOf(changes.at(-1)) !== undefined;
  return [
    el("div.title", {}, el("h2", {}, "History of ", name(place.key)), link({ key: null }, {}, "All keys")),
    last !== undefined && el("div.card", {}, el("p.about", {}, place.at ? "Its value then" : "Its value now"), content(last)),
    mayForget && el("div.row.end", {}, button("Forget this key", () => forgetKey(place.key, scopeOf(place)), { "data-id": "forget" })),
    steps.length
      ? el("ol.cards.timeline", {}, steps.reverse().map(step))
      : empty(["No changes", place.at && " by that time"], "Check the key and its exact scope. A forgotten key has no history."),
    isCut && el("p.quiet", {}, `Only the last ${CHANGES} changes are read. `, el("code", {}, "logmem state history"), " has them all."),
  ];
}

const shapeOf = (value) =>
  Array.isArray(value) ? "list" : value && typeof value === "object" && !JSON.isRawJSON?.(value) ? "object" : null;
const member = (value, key) => (Object.hasOwn(value, key) ? value[key] : undefined);

function* differences(before, after, path) {
  if (shapeOf(before) && shapeOf(before) === shapeOf(after)) {
    for (const key of new Set([...Object.keys(before), ...Object.keys(after)])) {
      yield* differences(member(before, key), member(after, key), [...path, key]);
    }
  } else if (JSON.stringify(before) !== JSON.stringify(after)) {
    if (before !== undefined) yield ["del", "−", path, before];
    if (after !== undefined) yield ["ins", "+", path, after];
  }
}

function difference(before, after) {
  const lines = [];
  for (const [tag, sign, path, value] of differences(before, after, [])) {
    if (lines.length === MOST_DIFFERENCES) return el("div.diff", {}, lines, el("p.quiet", {}, "And more."));
    const text = JSON.stringify(value);
    const shown = text.length > LONGEST_VALUE ? `${text.slice(0, LONGEST_VALUE)}…` : text;
    lines.push(el(tag, {}, `${sign} `, path.length > 0 && [name(path.join(".")), ": "], name(shown)));
  }
  return lines.length ? el("div.diff", {}, lines) : el("p.quiet", {}, "Nothing to show: it is the same, or has been forgotten.");
}
