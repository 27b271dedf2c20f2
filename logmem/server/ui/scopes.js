// The lists of users, agents and conversations, a page at a time.

import { get, session } from "./api.js";
import { button, el, lookUp, name } from "./dom.js";
import { go, link } from "./place.js";

const PAGE = 12;
const FIELDS = ["user", "agent", "conversation"];
const TITLES = { user: "Users", agent: "Agents", conversation: "Conversations" };

// For each list, the name that each page visited so far began after.
const starts = new Map();

export const scopes = (place, refresh) =>
  Promise.all(FIELDS.filter((field) => session.me[field] == null).map((field) => list(field, place, refresh)));

async function list(field, place, refresh) {
  const index = FIELDS.indexOf(field);
  const within = Object.fromEntries(FIELDS.slice(0, index).map((wider) => [wider, place[wider]]));
  const key = JSON.stringify([field, within]);
  const visited = starts.get(key) ?? [];
  const { names } = await get(`scopes/${field}`, { ...within, after: visited.at(-1), limit: PAGE + 1 });
  if (!names.length && !visited.length && !place[field] && field !== "user") return null;
  const narrower = Object.fromEntries(FIELDS.slice(index).map((each) => [each, null]));
  const choosing = (chosen) => ({ ...narrower, [field]: chosen, key: null, page: null });
  const choice = (chosen, label) => {
    const properties = { "aria-current": (place[field] ?? null) === chosen && "true", "data-id": `${field} ${chosen ?? ""}` };
    return el("li", {}, link(choosing(chosen), properties, label));
  };
  const turn = (label, pages) => button(label, () => refresh(starts.set(key, pages)), { "data-id": `${field}${label}` });
  const shown = names.slice(0, PAGE);
  const hasMore = names.length > PAGE;
  if (place[field] && !shown.includes(place[field])) shown.unshift(place[field]);
  return el(
    "section",
    { "aria-label": TITLES[field] },
    el("h2", {}, TITLES[field]),
    (hasMore || visited.length > 0) && lookUp(`Exact ${field}`, null, (chosen) => go(choosing(chosen)), "Go"),
    el("ul", {}, choice(null, el("span.quiet", {}, "All")), shown.map((each) => choice(each, name(each)))),
    el("div.row", {}, visited.length > 0 && turn("Back", visited.slice(0, -1)), hasMore && turn("More", [...visited, names[PAGE - 1]])),
  );
}
