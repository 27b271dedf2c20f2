// Facts: the current ones, found by their words or their keys, and one key's timeline.

import { forgetFact } from "./actions.js";
import { get, mayWrite, post, scopeOf, segment } from "./api.js";
import { card } from "./card.js";
import { button, code, el, empty, field, form, name, quiet, typedField } from "./dom.js";
import { listed, PAGE } from "./memories.js";
import { go, link, pages, refine, toView, within } from "./place.js";

const MOST_SEARCHED = 1000;
const SOURCES_OPENED = 5;

export const facts = {
  usesTime: () => true,

  controls(place) {
    if (place.key) return null;
    const query = field("Search the facts", place.q);
    const search = () => go(within({ q: query.value || null, named: null, page: null }));
    const key = typedField("Find a key", place.named, (named) => {
      query.value = "";
      refine({ named: named || null, q: null, page: null });
    });
    const open = () => key.value && go(toView("facts", { key: key.value }));
    return el("div.pair", {}, form("Search", search, query), form("Versions", open, key));
  },

  async results(place) {
    if (place.key) return timeline(place);
    if (place.named) return byKey(place);
    const example = code('remember("Lives in Lisbon", key="home")');
    const title = ["No facts", place.at && " at that time"];
    return listed(place, { keyed: true }, empty(title, "A fact is a memory with a key: ", example));
  },
};

async function byKey(place) {
  const body = { keyed: true, as_of: place.at, limit: MOST_SEARCHED };
  const { items, next } = await post("recall", scopeOf(place), body);
  const found = items.filter((item) => item.key.toLowerCase().includes(place.named.toLowerCase()));
  const advice = "For a fact that has been retired, type its whole key and choose Versions.";
  return [
    found.length
      ? el(
          "ol.cards",
          {},
          found.slice(0, PAGE).map((item) => card(item)),
        )
      : empty("No current key matches", advice),
    found.length > PAGE && quiet("More keys match. Type more of it."),
    next &&
      quiet("Only the newest 1,000 facts were searched. Choose a user, or type the whole key."),
  ];
}

async function timeline(place) {
  const { items } = await get(`facts/${segment(place.key)}/versions`, scopeOf(place));
  const moment = place.at ? new Date(place.at) : new Date();
  function standing(item) {
    if (new Date(item.at) > moment) return "Later";
    if (item.valid_until && new Date(item.valid_until) <= moment) return "Ended";
    return place.at ? "True then" : "True now";
  }
  const shown = (item, index) =>
    card(item, { badge: standing(item), showsSources: index < SOURCES_OPENED, inView: "facts" });
  const [newestFirst, start] = [items.reverse(), Number(place.page) || 0];
  const last = items.find((item) => new Date(item.at) <= new Date()) ?? items[0];
  const advice =
    "A key belongs to the exact scope that wrote it. Check the user, agent and conversation.";
  return [
    el(
      "div.title",
      {},
      el("h2", {}, "Versions of ", name(place.key)),
      el(
        "div.row.small",
        {},
        link(toView("facts"), {}, "All facts"),
        last && mayWrite() && button("Forget this fact", () => forgetFact(last)),
      ),
    ),
    items.length
      ? el("ol.cards.timeline", {}, newestFirst.slice(start, start + PAGE).map(shown))
      : empty("No versions", advice),
    pages(place, start + PAGE < items.length && start + PAGE),
  ];
}
