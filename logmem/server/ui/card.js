// One memory: its text, whose it is, why it ranked, where it came from, and what can be done to it.

import { forget, retire, revise } from "./actions.js";
import { get, mayWrite, orNull, scopeOf, segment } from "./api.js";
import { button, content, el, failure, name, pretty, when } from "./dom.js";
import { link } from "./place.js";

const MOST_SOURCES = 20;
const PARTS = {
  keywords: "It holds the query's words",
  meaning: "It is near the query in meaning",
  neighbours: "Turns beside it match",
  conversation: "Its conversation's best match",
  date: "It is from a date in the query",
  exact: "It holds a rare word of the query",
  speaker: "Who said it",
  time: "The query asks when",
  feedback: "Feedback that it was given",
  recency: "How new it is",
  reranker: "The reranker's score",
};

export function card(item, { badge, showsSources = false, inTimeline = false } = {}) {
  const id = (part) => JSON.stringify([item.user, item.agent, item.conversation, item.id, part]);
  const tag = (label, value) => value != null && el("span", {}, `${label} `, name(value));
  const action = (label, act) => button(label, () => act(item), { "data-id": id(label) });
  const toTimeline = { ...scopeOf(item), view: "facts", key: item.key };
  return el(
    "li.card",
    {},
    el(
      "div.head",
      {},
      content(item.content, item.content_base64, item.passage),
      badge && el(`span.badge.${badge.toLowerCase().split(" ")[0]}`, {}, badge),
      item.score != null && el("span.score", { title: "Score" }, item.score.toFixed(2)),
    ),
    item.explanation && reasons(item.explanation),
    el(
      "p.about",
      {},
      el("span", {}, when(item.at), item.valid_until && [" to ", when(item.valid_until)]),
      item.key != null && !inTimeline && link(toTimeline, { "data-id": id("key") }, "versions of ", name(item.key)),
      ["kind", "user", "agent", "conversation"].map((field) => tag(field, item[field])),
      item.expires && el("span", {}, "expires ", when(item.expires)),
    ),
    item.sources.length > 0 && sources(item, id("sources"), showsSources),
    el(
      "div.foot",
      {},
      details(item, id("details")),
      mayWrite() &&
        el(
          "div.row",
          {},
          item.content_base64 == null && action("Revise", revise),
          item.key != null && !item.valid_until && action("Retire", retire),
          action("Forget", forget),
        ),
    ),
  );
}

function reasons(explanation) {
  const parts = Object.entries(explanation).filter(([, share]) => Math.abs(share) >= 0.005);
  const row = ([part, share]) =>
    el(
      "li",
      {},
      el("meter", { value: Math.abs(share), "aria-label": part }),
      el("span.number", {}, `${share < 0 ? "−" : "+"}${Math.abs(share).toFixed(2)}`),
      PARTS[part] ?? part,
    );
  return el("ul.reasons", { "aria-label": "Why it ranked" }, parts.sort((a, b) => b[1] - a[1]).map(row));
}

function details(item, id) {
  const { metadata, feedback, revision } = item;
  const shown = el("pre.content", {}, pretty({ id: item.id, metadata, feedback, revision }));
  return el("details", { "data-id": id }, el("summary", { "data-id": `${id}s` }, "Details"), shown);
}

function sources(item, id, open) {
  const list = el("div", {}, el("p.quiet", {}, "Loading…"));
  async function one(source) {
    const found = await orNull(get(`memories/${segment(source)}`, scopeOf(item)));
    if (!found) return el("p.quiet", {}, name(source), " has expired or been forgotten.");
    const there = { ...scopeOf(found), view: null, key: null, q: null };
    const conversation = found.conversation != null && link(there, {}, "conversation ", name(found.conversation));
    return el("blockquote", {}, content(found.content, found.content_base64), el("p.about", {}, when(found.at), conversation));
  }
  const ontoggle = ({ target }) =>
    target.open &&
    Promise.all(item.sources.slice(0, MOST_SOURCES).map(one)).then(
      (quotes) => list.replaceChildren(...quotes),
      (error) => list.replaceChildren(failure(error)),
    );
  const count = item.sources.length;
  const title = count === 1 ? "1 source" : `${count} sources${count > MOST_SOURCES ? `, of which the first ${MOST_SOURCES}` : ""}`;
  return el("details.sources", { open, ontoggle, "data-id": id }, el("summary", { "data-id": `${id}s` }, title), list);
}
