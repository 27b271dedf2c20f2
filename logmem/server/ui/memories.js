// Memories: the newest, or the best for a query, with filters by kind and by metadata.

import { post, scopeOf } from "./api.js";
import { card } from "./card.js";
import { code, el, empty, field, form } from "./dom.js";
import { go, pages, within } from "./place.js";

export const PAGE = 25;

export const memories = {
  usesTime: () => true,

  controls(place) {
    const query = field("Search as your agent would", place.q, { class: "wide" });
    const kind = field("Kind", place.kind);
    const where = field("Metadata, as name=value or JSON", place.where, {
      placeholder: "Metadata: n=1",
    });
    const search = () =>
      go(
        within({
          q: query.value || null,
          kind: kind.value || null,
          where: where.value || null,
          page: null,
        }),
      );
    return form("Search", search, query, kind, where);
  },

  async results(place) {
    const filters = { kind: place.kind, where: place.where && filterIn(place.where) };
    const example = code('logmem remember "Prefers window seats" --user ana');
    const none = empty(["No memories", place.at && " at that time"], "To write one: ", example);
    return listed(place, filters, place.kind || place.where ? null : none);
  },
};

export async function listed(place, filters, none) {
  const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const asked = place.q ? { query: place.q, explain: true, timezone } : { cursor: place.page };
  const body = { ...asked, ...filters, as_of: place.at, limit: PAGE };
  const { items, next } = await post("recall", scopeOf(place), body);
  if (items.length)
    return [
      el(
        "ol.cards",
        {},
        items.map((item) => card(item)),
      ),
      pages(place, next),
    ];
  if (place.page) return [empty("That was all", "There is nothing older."), pages(place)];
  const advice = [
    "Try other words or filters, or a wider scope",
    place.at && ", or a later time",
    ".",
  ];
  return none && !place.q ? none : empty("Nothing matches", advice);
}

// A value that could be a number or a text matches either, since the visitor cannot know which.
function filterIn(text) {
  const parsed = (json) => {
    try {
      return JSON.parse(json);
    } catch {
      return undefined;
    }
  };
  if (text.trim().startsWith("{") && parsed(text)) return parsed(text);
  const [, name, value] = /^\s*([^={]+?)\s*=\s*(.*?)\s*$/.exec(text) ?? [];
  if (!name)
    throw new Error('write the metadata as source=chat, or as JSON such as {"n": {"$gt": 1}}');
  return { [name]: { $in: parsed(value) === undefined ? [value] : [value, parsed(value)] } };
}
