// The lists of users, agents and conversations. Typing narrows a list, and changes nothing else.

import { get, session } from "./api.js";
import { button, el, failure, name, quiet, redraw, typedField } from "./dom.js";
import { go, here, link } from "./place.js";

const PAGE = 12;
// A list of up to so many names is searched here, by any part. A longer one is asked by its start.
const MOST_SEARCHED = 1000;
const FIELDS = ["user", "agent", "conversation"];
const TITLES = { user: "Users", agent: "Agents", conversation: "Conversations" };

export function scopes() {
  const lists = FIELDS.filter((field) => session.me[field] == null).map(list);
  return {
    element: el(
      "div",
      {},
      lists.map((each) => each.element),
    ),
    show: (place) => lists.map((each) => each.show(place)),
    refresh: () => lists.map((each) => each.show(here())),
  };
}

async function matching(field, wider, typed, count) {
  const ask = async (query) => (await get(`scopes/${field}`, { ...wider, ...query })).names;
  if (!typed) return ask({ limit: count });
  const first = await ask({ limit: MOST_SEARCHED });
  const found = first.filter((each) => each.toLowerCase().includes(typed.toLowerCase()));
  if (first.length < MOST_SEARCHED) return found;
  // The last name that can come before every name that begins with what was typed.
  const letters = [...typed];
  const before = String.fromCodePoint(Math.max(letters.pop().codePointAt(0) - 1, 1));
  const begun = await ask({ after: `${letters.join("")}${before}\u{10ffff}`, limit: count });
  return [...new Set([...begun.filter((each) => each.startsWith(typed)), ...found])];
}

function list(field) {
  const index = FIELDS.indexOf(field);
  const choices = el("ul", { tabindex: -1 });
  let [count, drawing, widerKey] = [PAGE, 0, null];

  function choosing(chosen) {
    const place = here();
    const wider = Object.fromEntries(FIELDS.slice(0, index).map((each) => [each, place[each]]));
    const opensChat = field === "conversation" && chosen != null && !place.view;
    return { ...wider, [field]: chosen, at: place.at, view: opensChat ? "chat" : place.view };
  }

  async function show(place) {
    const wider = Object.fromEntries(FIELDS.slice(0, index).map((each) => [each, place[each]]));
    if (widerKey !== JSON.stringify(wider))
      [widerKey, count, input.value] = [JSON.stringify(wider), PAGE, ""];
    const [turn, typed] = [++drawing, input.value];
    const names = await matching(field, wider, typed, count + 1).catch((error) => error);
    if (turn !== drawing) return;
    if (names instanceof Error) return redraw(choices, el("li", {}, failure(names)));
    const shown = names.slice(0, count);
    if (place[field] && !typed && !shown.includes(place[field])) shown.unshift(place[field]);
    const choice = (chosen, label) => {
      const isCurrent = (place[field] ?? null) === chosen && "true";
      const properties = { "aria-current": isCurrent, "data-id": `=${chosen ?? ""}` };
      return el("li", {}, link(choosing(chosen), properties, label));
    };
    const more = () => {
      count = Math.min(count * 2, MOST_SEARCHED - 1);
      show(here());
    };
    element.hidden = !(shown.length || typed || field === "user");
    redraw(
      choices,
      !typed && choice(null, el("span.quiet", {}, "All")),
      shown.map((each) => choice(each, name(each))),
      typed && !shown.length && el("li", {}, quiet("None matches.")),
      names.length > count && el("li", {}, button("More", more, { "data-id": "more" })),
    );
  }

  const input = typedField(`Find a ${field}`.replace("a a", "an a"), "", () => show(here()));
  async function onsubmit(event) {
    event.preventDefault();
    await show(here());
    const names = [...choices.querySelectorAll("bdi")].map((each) => each.textContent);
    if (input.value && names.length)
      go(choosing(names.includes(input.value) ? input.value : names[0]));
  }
  const title = TITLES[field];
  const element = el(
    "section",
    { "aria-label": title },
    el("h2", {}, title),
    el("form.row", { onsubmit }, input),
    choices,
  );
  return { element, show };
}
