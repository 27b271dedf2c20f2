// Memories and facts: the newest, the best for a query, one key's timeline, or a receipt.

import { call, get, orNull, scopeOf, segment } from "./api.js";
import { card } from "./card.js";
import { el, empty, lookUp, name, when } from "./dom.js";
import { go, link } from "./place.js";

const PAGE = 25;

async function listed(place, keyed) {
  const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const asked = place.q ? { query: place.q, explain: true, timezone } : { cursor: place.page };
  const filters = { as_of: place.at, keyed };
  const { items, next } = await call("POST", "recall", scopeOf(place), { ...asked, ...filters, limit: PAGE });
  const then = place.at && " at that time";
  if (!items.length && place.q) return empty("Nothing matches", "Try other words, or a wider scope", then && ", or a later time", ".");
  if (!items.length && place.page) return [empty("That was all", "There is nothing older."), pages(place)];
  if (!items.length && keyed) return empty(["No facts", then], "A fact is a memory with a key: ", code('remember("Lives in Lisbon", key="home")'));
  if (!items.length) return empty(["No memories", then], "New ones appear here as they are written: ", code('logmem remember "Prefers window seats" --user ana'));
  return [el("ol.cards", {}, items.map((item) => card(item))), pages(place, next)];
}

const code = (text) => el("code", {}, text);

export const pages = (place, next) =>
  el(
    "nav.row.end",
    { "aria-label": "Pages" },
    place.page && link({ page: null }, {}, "First page"),
    next && link({ page: next }, { "data-id": "next" }, "Next page"),
  );

const searchBox = (place, label) => lookUp(label, place.q, (q) => go({ q, page: null }), "Search");

export async function memories(place) {
  return [searchBox(place, "Search as your agent would"), await listed(place)];
}

export async function facts(place) {
  if (place.key) return timeline(place);
  const byKey = lookUp("Versions of a key, even a retired one", null, (key) => go({ key }));
  return [el("div.pair", {}, searchBox(place, "Search the facts"), byKey), await listed(place, true)];
}

async function timeline(place) {
  const { items } = await get(`facts/${segment(place.key)}/versions`, scopeOf(place));
  const moment = place.at ? new Date(place.at) : new Date();
  function standing(item) {
    if (new Date(item.at) > moment) return "Later";
    if (item.valid_until && new Date(item.valid_until) <= moment) return "Ended";
    return place.at ? "True then" : "True now";
  }
  const shown = (item, index) => card(item, { badge: standing(item), showsSources: index < 5, inTimeline: true });
  const [newestFirst, start] = [items.reverse(), Number(place.page ?? 0)];
  return [
    el("div.title", {}, el("h2", {}, "Versions of ", name(place.key)), link({ key: null, page: null }, {}, "All facts")),
    items.length
      ? el("ol.cards.timeline", {}, newestFirst.slice(start, start + PAGE).map(shown))
      : empty("No versions", "A key belongs to the exact scope that wrote it. Check the user, agent and conversation."),
    pages(place, start + PAGE < items.length && start + PAGE),
  ];
}

export async function receipts(place) {
  const form = lookUp("A receipt's id", place.receipt, (receipt) => go({ receipt }));
  if (!place.receipt) {
    return [form, empty("What did the agent see?", "Record a recall with ", code('recall(query, receipt="request-42")'), ", and enter its id here.")];
  }
  const found = await orNull(get(`receipts/${segment(place.receipt)}`, scopeOf(place)));
  if (!found) return [form, empty("No such receipt", "Check the id and the scope. Receipts last 30 days by default.")];
  const asked = found.query == null ? "The newest memories" : ["Recalled for “", name(found.query), "”"];
  return [
    form,
    el("div.title", {}, el("h2", {}, asked), when(found.at)),
    found.items.length
      ? el("ol.cards", {}, found.items.map((item) => card(item, { badge: item.revised && "Revised since" })))
      : empty("Nothing to show", "The recall found nothing, or all that it found has been forgotten."),
  ];
}
