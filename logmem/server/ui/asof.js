// "As of": the field that sets the time, and the banner that says what it does in this view.

import { announce, el, typedField, when } from "./dom.js";
import { go, here, link, within } from "./place.js";

const SPELLING = /^(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d?):(\d\d)(?::(\d\d))?)?$/;
const END_OF_DAY = "T23:59:59.999";

// Returns null for no time, and undefined for a text that is none. A date alone means its end.
function parsed(text) {
  if (!text.trim()) return null;
  const [, year, month, day, hour, minute, second = 0] = SPELLING.exec(text.trim()) ?? [];
  const clock = hour ? [hour, minute, second] : [23, 59, 59, 999];
  const moment = new Date(year, month - 1, day, ...clock);
  const exists = moment.getDate() === Number(day) && moment.getMinutes() === Number(clock[1]);
  return exists && moment.getMonth() === month - 1 ? moment.toISOString() : undefined;
}

function spelt(iso) {
  const moment = new Date(iso ?? Number.NaN);
  if (Number.isNaN(moment.getTime())) return "";
  const local = new Date(moment - moment.getTimezoneOffset() * 60000).toISOString().slice(0, 23);
  return local.endsWith(END_OF_DAY) ? local.slice(0, 10) : local.slice(0, 19).replace("T", " ");
}

export function asOf() {
  function apply(text) {
    const at = parsed(text);
    if (at !== undefined && at !== (here().at ?? null)) go(within({ at, page: null }));
  }
  function onchange() {
    if (parsed(input.value) !== undefined) return apply(input.value);
    input.value = spelt(here().at);
    announce("Give a date such as 2025-03-01, with a time such as 14:30 if you like.");
  }
  const input = typedField("As of", "", apply, {
    placeholder: "YYYY-MM-DD HH:MM",
    size: 19,
    onchange,
  });
  const banner = el("div");

  function show(place, applies) {
    // What the visitor is typing stays as it is, for as long as it means the address's time.
    if (parsed(input.value) !== (place.at ?? null)) input.value = spelt(place.at);
    const words = applies
      ? ["Showing what was true on ", when(place.at), ", by all that is known today. "]
      : ["“As of” does not apply to this page, which shows the present. "];
    const back = link(within({ at: null, page: null }), {}, "Back to now");
    banner.replaceChildren(...(place.at ? [el("p.past", {}, words, back)] : []));
  }

  return { field: el("label", {}, "As of", input), banner, show };
}
