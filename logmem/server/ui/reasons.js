// Why a result ranked: each part of its score, the largest first.

import { el } from "./dom.js";

const PARTS = {
  keywords: "It holds the query's words",
  meaning: "It is near the query in meaning",
  neighbours: "Turns beside it match",
  conversation: "Its conversation's best match",
  date: "It is from a date in the query",
  exact: "It holds a rare word of the query",
  speaker: "Who said it",
  other_version: "Another version of this fact matches",
  news: "It tells something new",
  linked: "A better match leads to it, by a name or a source",
  latest: "It is a later word on the subject",
  earliest: "It is an earlier word on the subject",
  successor: "It seems to replace a match",
  time: "The query asks when",
  feedback: "Feedback that it was given",
  recency: "How new it is",
  reranker: "The reranker's score",
};

export function reasons(explanation) {
  const parts = Object.entries(explanation).filter(([, share]) => Math.abs(share) >= 0.005);
  const row = ([part, share]) =>
    el(
      "li",
      {},
      el("meter", { value: Math.abs(share), "aria-label": part }),
      el("span.number", {}, `${share < 0 ? "−" : "+"}${Math.abs(share).toFixed(2)}`),
      PARTS[part] ?? part,
    );
  parts.sort((one, other) => other[1] - one[1]);
  return parts.length > 0 && el("ul.reasons", { "aria-label": "Why it ranked" }, parts.map(row));
}
