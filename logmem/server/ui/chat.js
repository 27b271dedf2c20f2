// A conversation as a chat, with its tool calls and results, and each turn's receipt.

import { call, get, post, scopeOf, segment, session, unless } from "./api.js";
import { card } from "./card.js";
import { code, el, empty, name, quiet } from "./dom.js";
import { link, toView, within } from "./place.js";
import { toReceipt } from "./receipts.js";

const PAGE = 40;
// A receipt belongs to a turn if it has that turn's words as its query, and was made so near to it.
const NEAR_MS = 10 * 60 * 1000;

export const chat = {
  usesTime: (place) => Boolean(place.conversation ?? session.me.conversation),

  async results(place) {
    if (!this.usesTime(place)) return conversations(place);
    const { items, hasEarlier, hasLater } = await pageAt(place);
    if (!items.length)
      return empty(
        ["No messages", place.at && " at that time"],
        "Check the user and the conversation.",
      );
    const receipts = await receiptsAround(items);
    const shown = items.map((item) => {
      const made = card(item, { inView: "chat", extra: receiptsOf(item, receipts) });
      if (item.id === place.message) made.setAttribute("aria-current", "true");
      return made;
    });
    const step = (label, edge) => {
      const there = within({ message: null, before: null, after: null, ...edge });
      return el("nav.row.end", { "aria-label": label }, link(there, {}, label));
    };
    const isLost = place.message && !items.some((item) => item.id === place.message);
    return [
      isLost && quiet("That message is not here: it has gone, or it is from a later time."),
      hasEarlier && step("Earlier messages", { before: items[0].id }),
      el("ol.cards.chat", {}, shown),
      hasLater && step("Later messages", { after: items.at(-1).id }),
    ];
  },
};

async function conversations(place) {
  const { sessions } = await get("sessions", { ...scopeOf(place), limit: PAGE });
  const row = (each) => {
    const there = toView("chat", { user: each.user, conversation: each.id });
    return el(
      "li.card",
      {},
      el("div.title", {}, link(there, {}, name(each.id)), quiet(name(each.user ?? ""))),
    );
  };
  if (!sessions.length)
    return empty("No conversations", "To begin one: ", code('session("c1").add_message("Hello")'));
  const more =
    sessions.length === PAGE &&
    quiet("To find an older one, type its name in the list of conversations.");
  return [el("h2", {}, "The latest conversations"), el("ol.cards", {}, sessions.map(row)), more];
}

// One more than a page is asked for, to know whether the chat goes on in that direction.
async function pageAt(place) {
  const ask = async (edge, count) => {
    const body = { ...edge, oldest_first: "after" in edge, as_of: place.at, limit: count + 1 };
    const { items } = await post("recall", scopeOf(place), body);
    const kept = items.slice(0, count);
    return ["after" in edge ? kept : kept.reverse(), items.length > count];
  };
  if (place.after) {
    const [items, hasLater] = await ask({ after: place.after }, PAGE);
    return { items, hasEarlier: true, hasLater };
  }
  const isThere =
    place.message &&
    (await unless(
      ["not_found"],
      call("GET", `memories/${segment(place.message)}`, scopeOf(place)),
    ));
  if (!isThere) {
    const [items, hasEarlier] = await ask({ before: place.before }, PAGE);
    return { items, hasEarlier, hasLater: Boolean(place.before) };
  }
  // The page runs up to a few messages past the one that was asked for.
  const [later, hasLater] = await ask({ after: place.message }, PAGE / 4);
  const [upTo, hasEarlier] = await ask({ before: later[0]?.id }, PAGE - later.length);
  return { items: [...upTo, ...later], hasEarlier, hasLater };
}

async function receiptsAround(items) {
  const times = items.map((item) => new Date(item.at).getTime());
  const since = new Date(Math.min(...times) - NEAR_MS).toISOString();
  const until = new Date(Math.max(...times) + NEAR_MS).toISOString();
  return (await get("receipts", { user: items[0].user, since, until, limit: 1000 })).items;
}

function receiptsOf(item, receipts) {
  const text = (item.turn ? item.turn.speaker === "user" && item.turn.text : item.content) || null;
  const isOwn = (receipt) =>
    receipt.user === item.user &&
    [null, item.conversation].includes(receipt.conversation) &&
    receipt.query === text?.trim?.() &&
    Math.abs(new Date(receipt.at) - new Date(item.at)) <= NEAR_MS;
  return receipts
    .filter(isOwn)
    .map((each) => link(toReceipt(each), {}, "what the agent was given"));
}
