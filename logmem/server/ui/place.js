// Where the visitor is. The address holds the whole view, and the page is drawn only from it.
// It is in the fragment, so that no name reaches a proxy's log.

import { queryOf, scopeOf } from "./api.js";
import { el } from "./dom.js";

export const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// The address with some of its fields changed, for a step within a view.
export const within = (changes) => ({ ...here(), ...changes });

// The address of another view. It keeps the scope and the time, and nothing of the present view.
export const toView = (view, fields = {}) => ({
  ...scopeOf(here()),
  at: here().at,
  view,
  ...fields,
});

export function go(place) {
  const hash = `#${queryOf(place)}`;
  if (hash === (location.hash || "#")) dispatchEvent(new Event("refresh"));
  else location.hash = hash;
}

// For a filter that applies as it is typed. It adds no step to the history, and keeps the field.
export function refine(changes) {
  history.replaceState(history.state, "", `#${queryOf(within(changes))}`);
  dispatchEvent(new Event("refresh"));
}

export function link(place, properties, ...children) {
  return el("a", { href: `#${queryOf(place)}`, ...properties }, ...children);
}

export function pages(place, next) {
  return el(
    "nav.row.end",
    { "aria-label": "Pages" },
    place.page && link(within({ page: null }), {}, "First page"),
    next && link(within({ page: next }), {}, "Next page"),
  );
}
