// The page around a view. It draws again when the place changes, and when the store does.

import { scopeOf, session, watch } from "./api.js";
import { button, el, failure, name, redraw, when } from "./dom.js";
import { health } from "./health.js";
import { facts, memories, receipts } from "./memories.js";
import { go, here, link } from "./place.js";
import { scopes } from "./scopes.js";
import { state } from "./state.js";

const VIEWS = { memories, facts, state, receipts, health };
// A busy store redraws no more often than this.
const PAUSE_MS = 1000;

export function shell(signal, signOut) {
  const side = el("div", { tabindex: -1 });
  const trail = el("p.trail");
  const tabs = el("nav.tabs", { "aria-label": "Views" });
  const past = el("div");
  const view = el("div.view", { tabindex: -1 });
  const live = el("span.live", { role: "status" });
  const onchange = () => go({ at: time.value ? new Date(time.value).toISOString() : null, page: null });
  const time = el("input", { type: "datetime-local", step: 1, max: "9999-01-01T00:00", onchange });
  let [drawing, isStale, watched, watching] = [0, false, null, null];

  async function fill(region, making, turn) {
    const made = await making.catch((error) => failure(error, draw));
    if (turn !== drawing) return;
    redraw(region, made);
    region.removeAttribute("aria-busy");
  }

  function draw() {
    const [place, turn] = [here(), ++drawing];
    isStale = false;
    return Promise.all([fill(view, VIEWS[viewOf(place)](place), turn), fill(side, scopes(place, draw), turn)]);
  }

  function arrive() {
    const place = here();
    const tab = (each) => {
      const properties = { "aria-current": each === viewOf(place) && "page", "data-id": each };
      return link({ view: each, key: null, q: null, page: null }, properties, each[0].toUpperCase() + each.slice(1));
    };
    redraw(tabs, Object.keys(VIEWS).map(tab));
    const names = Object.keys(scopeOf(place)).map((field) => [field, place[field] ?? session.me[field]]);
    const chosen = names.filter(([, value]) => value != null).map(([field, value]) => el("span", {}, `${field} `, el("strong", {}, name(value))));
    redraw(trail, el("span", {}, "namespace ", el("strong", {}, name(session.me.namespace))), chosen);
    const back = link({ at: null, page: null }, {}, "Back to now");
    redraw(past, place.at && el("p.past", {}, "Showing what was true on ", when(place.at), ", by all that is known today. ", back));
    if (document.activeElement !== time) time.value = localTime(place.at);
    view.setAttribute("aria-busy", "true");
    follow(place);
    draw();
  }

  // The user, and not the conversation, since the lists beside the view change too.
  function follow({ user = null }) {
    if (watching && user === watched) return;
    watching?.abort();
    [watched, watching] = [user, new AbortController()];
    const onState = (isUp) => {
      live.textContent = isUp ? "Live" : "Reconnecting…";
      live.classList.toggle("up", isUp);
    };
    watch({ user }, AbortSignal.any([signal, watching.signal]), () => (isStale = true), onState);
  }

  async function keepUp() {
    while (!signal.aborted) {
      const isInUse = document.hidden || document.querySelector("dialog") || !getSelection().isCollapsed;
      if (!isInUse && !view.hasAttribute("aria-busy") && (isStale || viewOf(here()) === "health")) await draw();
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }

  addEventListener("hashchange", arrive, { signal });
  arrive();
  keepUp();
  const isWide = matchMedia("(min-width: 50rem)");
  const aside = el("details", { open: isWide.matches }, el("summary", {}, "Users and conversations"), side);
  isWide.addEventListener("change", () => (aside.open = isWide.matches), { signal });
  return [
    button("Skip to the results", () => view.focus(), { class: "skip" }),
    el("header", {}, el("h1", {}, "logmem"), live, el("label", {}, "As of", time), button("Sign out", signOut)),
    el("div.columns", {}, el("aside", {}, aside), el("main", {}, trail, tabs, past, view)),
  ];
}

const viewOf = (place) => (Object.hasOwn(VIEWS, place.view) ? place.view : "memories");

function localTime(iso) {
  const moment = new Date(iso);
  return isNaN(moment) ? "" : new Date(moment - moment.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}
