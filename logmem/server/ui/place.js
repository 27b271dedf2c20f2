// Where the visitor is. It lives in the fragment, so Back works and no name reaches a proxy's log.

import { queryOf } from "./api.js";
import { el } from "./dom.js";

export const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const hashOf = (changes) => `#${queryOf({ ...here(), ...changes })}`;

export function go(changes) {
  const hash = hashOf(changes);
  if (hash === location.hash) dispatchEvent(new Event("hashchange"));
  else location.hash = hash;
}

export const link = (changes, properties, ...children) =>
  el("a", { href: hashOf(changes), ...properties }, ...children);
