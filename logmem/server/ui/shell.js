// The page around a view. It draws when the address changes, or when the visitor asks it to.
//
// A view has `controls`, which are drawn at once, and `results`, which wait for the server. It has
// `usesTime` if "As of" applies to it.

import { eraseUser, exportUser } from "./actions.js";
import { mayWrite, scopeOf, session } from "./api.js";
import { asOf } from "./asof.js";
import { chat } from "./chat.js";
import { button, el, failure, name, quiet, redraw } from "./dom.js";
import { facts } from "./facts.js";
import { health } from "./health.js";
import { live } from "./live.js";
import { memories } from "./memories.js";
import { here, link, toView } from "./place.js";
import { prompt } from "./prompt.js";
import { receipts } from "./receipts.js";
import { scopes } from "./scopes.js";
import { state } from "./state.js";

const VIEWS = { memories, chat, facts, prompt, receipts, state, health };

const nameOf = (place) => (Object.hasOwn(VIEWS, place.view) ? place.view : "memories");
const titled = (view) => view[0].toUpperCase() + view.slice(1);

export function shell(signal, signOut) {
  const tabs = el("nav.tabs", { "aria-label": "Views" });
  const [trail, controls] = [el("div.title"), el("div.controls", { tabindex: -1 })];
  const results = el("div.view", { tabindex: -1 });
  const [time, side] = [asOf(), scopes()];
  const following = live(signal, fillIfEmpty, refresh);
  let [drawing, shownView, shownHash] = [0, null, null];

  // An empty page has nothing that could move, so it takes its first change without being asked.
  function fillIfEmpty() {
    const isEmpty = results.firstChild?.matches(".empty") && !results.hasAttribute("aria-busy");
    const isQuery = here().q || here().input;
    if (isEmpty && !isQuery && getSelection().isCollapsed) load();
    return isEmpty && !isQuery;
  }

  async function load() {
    const [place, turn] = [here(), ++drawing];
    following.follow(place);
    results.setAttribute("aria-busy", "true");
    const made = await VIEWS[nameOf(place)]
      .results(place)
      .catch((error) => failure(error, refresh));
    if (turn !== drawing) return false;
    redraw(results, made);
    results.removeAttribute("aria-busy");
    shownHash = location.hash;
    return true;
  }

  function refresh() {
    drawLinks(here());
    side.refresh();
    load();
  }

  function drawLinks(place) {
    const tab = (view) => {
      const properties = { "aria-current": view === nameOf(place) && "page", "data-id": view };
      return link(toView(view), properties, titled(view));
    };
    redraw(tabs, Object.keys(VIEWS).map(tab));
    time.show(place, VIEWS[nameOf(place)].usesTime?.(place));
  }

  async function arrive() {
    const [place, top] = [here(), history.state?.top];
    drawLinks(place);
    redraw(trail, trailOf(place));
    redraw(controls, VIEWS[nameOf(place)].controls?.(place));
    if (shownView !== nameOf(place)) redraw(results, quiet("Loading…"));
    shownView = nameOf(place);
    side.show(place);
    if (!(await load())) return;
    const target = results.querySelector("[aria-current]");
    if (top === undefined && target) {
      target.scrollIntoView({ block: "center" });
      target.focus({ preventScroll: true });
    } else {
      scrollTo(0, top ?? 0);
    }
  }

  function rememberScroll() {
    // A scroll can end just after a click has changed the address, and is then the last view's.
    if (location.hash === shownHash) history.replaceState({ top: scrollY }, "");
  }

  history.scrollRestoration = "manual";
  addEventListener("scrollend", rememberScroll, { signal });
  addEventListener("hashchange", arrive, { signal });
  addEventListener("refresh", refresh, { signal });
  arrive();
  const isWide = matchMedia("(min-width: 50rem)");
  const summary = el("summary", {}, "Users and conversations");
  const aside = el("details", { open: isWide.matches }, summary, side.element);
  isWide.addEventListener("change", () => aside.toggleAttribute("open", isWide.matches), {
    signal,
  });
  const main = el("main", {}, trail, tabs, time.banner, controls, results);
  return [
    button("Skip to the results", () => results.focus(), { class: "skip" }),
    el(
      "header",
      {},
      el("h1", {}, "logmem"),
      following.state,
      time.field,
      button("Sign out", signOut),
    ),
    following.offer,
    el("div.columns", {}, el("aside", {}, aside), main),
  ];
}

function trailOf(place) {
  const chosen = (field) => place[field] ?? session.me[field];
  const step = (field, value) =>
    value != null && el("span", {}, `${field} `, el("strong", {}, name(value)));
  const steps = Object.keys(scopeOf(place)).map((field) => step(field, chosen(field)));
  const user = chosen("user");
  const isWholeUser = user != null && chosen("agent") == null && chosen("conversation") == null;
  return [
    el("p.trail", {}, step("namespace", session.me.namespace), steps),
    isWholeUser &&
      el(
        "div.row.small",
        {},
        button("Export this user", () => exportUser(user)),
        mayWrite() && button("Erase this user", () => eraseUser(user)),
      ),
  ];
}
