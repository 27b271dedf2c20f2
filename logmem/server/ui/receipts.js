// Receipts: a list by time, and what one recall or prompt gave the agent.

import { get, scopeOf, segment, unless } from "./api.js";
import { card } from "./card.js";
import { code, counted, el, empty, field, form, name, quiet, when } from "./dom.js";
import { PAGE } from "./memories.js";
import { go, link, pages, toView } from "./place.js";

export const toReceipt = (each) => toView("receipts", { ...scopeOf(each), receipt: each.id });

export const receipts = {
  usesTime: (place) => !place.receipt,

  controls(place) {
    const id = field("A receipt's id", place.receipt);
    return form("Show", () => go(toView("receipts", { receipt: id.value || null })), id);
  },

  results: (place) => (place.receipt ? one(place) : list(place)),
};

const asked = (receipt) =>
  receipt.query == null ? "The newest memories" : ["“", name(receipt.query), "”"];

async function list(place) {
  const { items } = await get("receipts", {
    ...scopeOf(place),
    until: place.page ?? place.at,
    limit: PAGE,
  });
  const row = (each) =>
    el(
      "li.card",
      {},
      el("div.title", {}, link(toReceipt(each), {}, asked(each)), when(each.at)),
      el(
        "p.about",
        {},
        el("span", {}, counted(each.count, "item")),
        ["id", "user", "agent", "conversation"].map(
          (f) => each[f] != null && el("span", {}, `${f} `, name(each[f])),
        ),
      ),
    );
  const example = code('context.messages(input, receipt="request-42")');
  return [
    items.length
      ? el("ol.cards", {}, items.map(row))
      : empty(
          ["No receipts", (place.page ?? place.at) && " before that time"],
          "To record what an agent is given: ",
          example,
        ),
    pages(place, items.length === PAGE && items.at(-1).at),
  ];
}

function badgeOf(item) {
  if (item.revised) return "Revised since";
  return item.valid_until && new Date(item.valid_until) <= new Date() && "Ended since";
}

const whyUnranked = (item) =>
  item.score == null && el("span", {}, item.key == null ? "not ranked" : "given as a current fact");

async function one(place) {
  const query = { ...scopeOf(place), wide: true };
  const found = await unless(["not_found"], get(`receipts/${segment(place.receipt)}`, query));
  if (!found)
    return empty(
      "No such receipt",
      "Check the id and the scope. Receipts last 30 days by default.",
    );
  const notes = [
    found.replaced && "An earlier receipt had this id, and this one replaced it.",
    found.gone > 0 &&
      `The agent also got ${counted(found.gone, "item")}, since forgotten or expired.`,
    found.outside > 0 &&
      `The agent also got ${counted(found.outside, "item")} that this token may not read.`,
  ];
  return [
    el("div.title", {}, el("h2", {}, asked(found)), when(found.at)),
    notes.map((note) => note && el("p.past", {}, note)),
    el(
      "ol.cards",
      {},
      found.items.map((item) => card(item, { badge: badgeOf(item), extra: whyUnranked(item) })),
    ),
    !(found.items.length || found.gone || found.outside) && quiet("The agent was given no memory."),
  ];
}
