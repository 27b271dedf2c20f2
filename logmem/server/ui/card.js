// One memory: its text, whose it is, why it ranked, its links, and what can be done to it.

import { forget, relatedTo, retire, revise } from "./actions.js";
import { mayWrite, scopeOf } from "./api.js";
import { contentOf, storedValue } from "./content.js";
import { button, counted, el, lazy, name, quiet, when } from "./dom.js";
import { identityOf } from "./live.js";
import { link, toView } from "./place.js";
import { reasons } from "./reasons.js";

export function card(item, { badge, extra, inView, showsSources = false } = {}) {
  const score = item.score != null && el("span.score", { title: "Score" }, item.score.toFixed(2));
  const label = badge && el(`span.badge.${badge.toLowerCase().split(" ")[0]}`, {}, badge);
  const count = item.sources.length;
  return el(
    "li.card",
    { "data-item": identityOf(item), "data-speaker": item.turn?.speaker, tabindex: -1 },
    el("div.head", {}, contentOf(item), label, score),
    item.explanation && reasons(item.explanation),
    el("p.about", {}, about(item, inView), extra),
    count > 0 && lazy(counted(count, "source"), () => sourcesOf(item), showsSources),
    el(
      "div.foot",
      {},
      el(
        "div.folds",
        {},
        lazy("Details", async () => storedValue({ ...item, turn: undefined })),
        item.key == null && lazy("Drawn from it", () => drawnFrom(item)),
      ),
      mayWrite() && actions(item),
    ),
  );
}

function about(item, inView) {
  const tag = (label) => item[label] != null && el("span", {}, `${label} `, name(item[label]));
  return [
    el("span", {}, when(item.at), item.valid_until && [" to ", when(item.valid_until)]),
    inView !== "facts" && toVersions(item),
    inView !== "chat" && [tag("kind"), tag("user"), toChat(item) || tag("conversation")],
    tag("agent"),
    item.expires && el("span", {}, "expires ", when(item.expires)),
  ];
}

function actions(item) {
  const isCurrent =
    new Date(item.at) <= new Date() && !(new Date(item.valid_until ?? NaN) <= new Date());
  return el(
    "div.row",
    {},
    item.content_base64 == null && button("Revise", () => revise(item)),
    item.key != null && isCurrent && button("Retire", () => retire(item)),
    button("Forget", () => forget(item)),
  );
}

function toVersions(item) {
  const there = toView("facts", { ...scopeOf(item), key: item.key });
  return item.key != null && link(there, {}, "versions of ", name(item.key));
}

function toChat(item) {
  const there = toView("chat", { ...scopeOf(item), agent: null, at: null, message: item.id });
  return item.conversation != null && link(there, {}, "in conversation ", name(item.conversation));
}

function quote(item) {
  const links = el("p.about", {}, when(item.at), toVersions(item), toChat(item));
  return el("blockquote", {}, contentOf(item), links);
}

async function sourcesOf(item) {
  const { sources } = await relatedTo(item);
  const gone = item.sources.length - sources.length;
  const note = `Not shown: ${counted(gone, "source")} that expired, or that this token may not read.`;
  return [sources.map(quote), gone > 0 && quiet(note)];
}

async function drawnFrom(item) {
  const { derived } = await relatedTo(item);
  return derived.length ? derived.map(quote) : quiet("Nothing was drawn from it.");
}
