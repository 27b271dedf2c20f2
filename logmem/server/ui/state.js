// Named state: a scope's keys, and one key's history as differences.

import { forgetKey } from "./actions.js";
import { get, mayWrite, scopeOf, segment } from "./api.js";
import { storedValue } from "./content.js";
import { difference } from "./diff.js";
import { button, code, el, empty, lazy, name, quiet, typedField, when } from "./dom.js";
import { PAGE } from "./memories.js";
import { link, pages, refine, toView } from "./place.js";

const CHANGES = 999;

export const state = {
  usesTime: (place) => Boolean(place.key),

  controls(place) {
    const narrow = (q) => refine({ q: q || null, page: null });
    return !place.key && el("div.row", {}, typedField("Keys that begin with", place.q, narrow));
  },

  results: (place) => (place.key ? history(place) : keys(place)),
};

async function keys(place) {
  const query = { ...scopeOf(place), prefix: place.q, after: place.page, limit: PAGE };
  const { entries } = await get("state", query);
  const row = (entry) =>
    el(
      "li.card",
      {},
      el(
        "div.title",
        {},
        link(toView("state", { key: entry.key }), {}, name(entry.key)),
        when(entry.at),
      ),
      storedValue(entry.value, entry.value_base64),
    );
  const advice =
    "A key belongs to the exact scope that wrote it. Choose its user, agent and conversation.";
  return [
    entries.length ? el("ol.cards", {}, entries.map(row)) : empty("No keys", advice),
    pages(place, entries.length === PAGE && entries.at(-1).key),
  ];
}

function valueAfter(change) {
  if (!change || change.redacted || change.type === "unset") return undefined;
  return change.value_base64 == null ? change.value : `base 64: ${change.value_base64}`;
}

async function history(place) {
  const { changes } = await get(`history/${segment(place.key)}`, {
    ...scopeOf(place),
    limit: CHANGES + 1,
  });
  const isCut = changes.length > CHANGES;
  const steps = changes
    .map((change, index) => ({ change, before: valueAfter(changes[index - 1]) }))
    .slice(isCut ? 1 : 0)
    .filter(({ change }) => !place.at || new Date(change.time) <= new Date(place.at))
    .reverse();
  const step = ({ change, before }) =>
    el(
      "li.card",
      {},
      el("p.about", {}, when(change.time), el("span", {}, change.cause ?? change.type)),
      difference(before, valueAfter(change)),
      valueAfter(change) !== undefined &&
        lazy("The whole value", async () => storedValue(valueAfter(change))),
    );
  const [value, start, newest] = [
    valueAfter(steps[0]?.change),
    Number(place.page) || 0,
    changes.at(-1),
  ];
  const mayForget = mayWrite() && valueAfter(newest) !== undefined;
  const forget = mayForget && button("Forget this key", () => forgetKey(newest, scopeOf(place)));
  const none = isCut
    ? empty("“As of” does not reach that far back", "The key has changed too often since then.")
    : empty(["No changes", place.at && " by that time"], "Check the key and its exact scope.");
  return [
    el(
      "div.title",
      {},
      el("h2", {}, "History of ", name(place.key)),
      el("div.row.small", {}, link(toView("state"), {}, "All keys"), forget),
    ),
    value !== undefined &&
      el(
        "div.card",
        {},
        el("p.about", {}, place.at ? "Its value then" : "Its value now"),
        storedValue(value),
      ),
    steps.length ? el("ol.cards.timeline", {}, steps.slice(start, start + PAGE).map(step)) : none,
    isCut &&
      quiet(
        `Only the last ${CHANGES} changes are read. `,
        code("logmem state history"),
        " has them all.",
      ),
    pages(place, start + PAGE < steps.length && start + PAGE),
  ];
}
