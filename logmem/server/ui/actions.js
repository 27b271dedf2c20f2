// Changing the store. Each action asks first, and names the version that the visitor saw.

import { call, get, post, scopeOf, segment, send, session } from "./api.js";
import { contentOf } from "./content.js";
import { checkbox, confirm } from "./dialog.js";
import { announce, counted, el, name, quiet } from "./dom.js";

const pathOf = (item) => `memories/${segment(item.id)}`;
const tagOf = (item) => `${encodeURIComponent(item.id)}:${item.revision}`;
const quoted = (item) => el("blockquote", {}, contentOf(item));

export const relatedTo = (item) => get(`${pathOf(item)}/related`, { ...scopeOf(item), wide: true });

export function revise(item) {
  // A text area turns every line break into \n, so a text with mixed breaks is edited as JSON.
  const { content } = item;
  const hasCrLf = typeof content === "string" && content.includes("\r");
  const isText = typeof content === "string" && !(hasCrLf && /\r(?!\n)|(?<!\r)\n/.test(content));
  const value = isText ? content : JSON.stringify(content, null, 2);
  const area = el("textarea", { rows: 8, dir: "auto", value });
  const untouched = area.value;
  let seen = item;

  function typed() {
    if (!area.value.trim()) throw new Error("it is blank; to remove a memory, forget it");
    if (isText) return JSON.stringify(hasCrLf ? area.value.replaceAll("\n", "\r\n") : area.value);
    JSON.parse(area.value);
    return area.value;
  }

  async function act() {
    if (area.value === untouched) return;
    try {
      await call("PATCH", pathOf(item), scopeOf(item), {
        body: `{"content": ${typed()}}`,
        tag: tagOf(seen),
      });
    } catch (error) {
      if (error.code !== "precondition_failed") throw error;
      seen = await call("GET", pathOf(item), scopeOf(item), { tag: "*" });
      const conflict =
        "someone else has changed it to the text below; save again to replace theirs";
      throw Object.assign(new Error(conflict), { shown: quoted(seen) });
    }
  }

  const describe = async () => [
    el(
      "p",
      {},
      "It keeps its id, time and feedback. What was drawn from the old text is withdrawn.",
    ),
    el("label", {}, isText ? "Text" : "JSON", area),
  ];
  confirm({
    verb: "Revise",
    subject: "this memory",
    describe,
    act,
    done: "Revised.",
    isSafe: true,
  });
}

export function retire(item) {
  confirm({
    verb: "Retire",
    subject: name(item.key),
    describe: async () => [
      quoted(item),
      el("p", {}, "From now on it is not true. Its versions stay."),
    ],
    act: () =>
      call("POST", `facts/${segment(item.key)}/retire`, scopeOf(item), { tag: tagOf(item) }),
    done: "Retired.",
  });
}

export function forget(item) {
  const [undo, undoing] = checkbox("It was a mistake, so the version before it is true again");
  async function describe() {
    const { derived, is_cut: isCut } = await relatedTo(item);
    const others = "These were drawn from it and go too, unless another message also stated them:";
    return [
      quoted(item),
      el("p", {}, derived.length ? others : "Nothing was drawn from it."),
      derived.map(quoted),
      isCut && quiet("And more."),
      item.key != null && undoing,
      el("p", {}, "This cannot be undone."),
    ];
  }
  const query = () => ({ ...scopeOf(item), undo: undo.checked || null });
  const act = () => call("DELETE", pathOf(item), query(), { tag: tagOf(item) });
  confirm({ verb: "Forget", subject: "this memory", describe, act, done: "Forgotten." });
}

export function forgetFact(seen) {
  const asked = (query) =>
    call(
      "DELETE",
      `facts/${segment(seen.key)}`,
      { ...scopeOf(seen), ...query },
      { tag: tagOf(seen) },
    );
  async function describe() {
    const { items, threads } = await asked({ dry_run: true });
    const kept = "These LangGraph threads keep the text, until their sessions are deleted: ";
    return [
      el("p", {}, "These versions and the messages that they cite go, and this cannot be undone:"),
      items.map(quoted),
      threads.length > 0 && el("p.past", {}, kept, name(threads.join(", "))),
    ];
  }
  confirm({ verb: "Forget", subject: name(seen.key), describe, act: asked, done: "Forgotten." });
}

export function forgetKey(entry, scope) {
  confirm({
    verb: "Forget",
    subject: name(entry.key),
    describe: async () => el("p", {}, "Its value and its history go, and this cannot be undone."),
    act: () => call("DELETE", `state/${segment(entry.key)}`, scope, { tag: entry.version }),
    done: "Forgotten.",
  });
}

export function eraseUser(user) {
  const [revoke, revoking] = checkbox("Also revoke their tokens");
  async function describe() {
    const count = async (filters) => (await post("count", { user }, filters)).count;
    const [all, facts, messages] = await Promise.all(
      [{}, { keyed: true }, { kind: "message" }].map(count),
    );
    const parts = [
      counted(messages, "message"),
      `${counted(facts, "fact")}, with every earlier version`,
      counted(Math.max(all - facts - messages, 0), "other memory", "other memories"),
      "All of their named state, tasks, checkpoints and receipts",
    ];
    return [
      el("p", {}, "All of this goes, and it cannot be undone:"),
      el(
        "ul.bulleted",
        {},
        parts.map((part) => el("li", {}, part)),
      ),
      session.me.rights === "admin" && revoking,
    ];
  }
  const act = () => post("forget-all", { user }, revoke.checked ? { revoke: true } : {});
  confirm({ verb: "Erase", subject: name(user), describe, act, done: "Erased." });
}

export async function exportUser(user) {
  try {
    const response = await send(
      "GET",
      "export",
      { user },
      { signal: new AbortController().signal },
    );
    const href = URL.createObjectURL(await response.blob());
    el("a", { href, download: `${user}.jsonl` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    announce(`The export failed: ${error.message}.`);
  }
}
