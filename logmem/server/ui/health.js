// How the store stands. Only a token for the whole namespace sees more than its own usage.

import { get, scopeOf } from "./api.js";
import { counted, el, name, when } from "./dom.js";

const UNITS = Object.entries({ day: 86400, hour: 3600, minute: 60, second: 1 });

const size = (bytes) =>
  bytes < 1e6
    ? `${Math.ceil(bytes / 1e3)} kB`
    : `${(bytes / 1e6).toLocaleString([], { maximumFractionDigits: 1 })} MB`;

const table = (caption, heads, rows) =>
  el(
    "table.card",
    {},
    el("caption", {}, caption),
    el(
      "tr",
      {},
      heads.map((head) => el("th", { scope: "col" }, head)),
    ),
    rows.map((cells) =>
      el(
        "tr",
        {},
        cells.map((cell) => el("td", {}, cell)),
      ),
    ),
  );

function age(seconds, otherwise) {
  if (seconds == null) return otherwise;
  const [unit, length] = UNITS.find(([, each]) => seconds >= each) ?? UNITS.at(-1);
  return counted(Math.round((seconds / length) * 10) / 10, unit);
}

function upkeep({ unerased_seconds: unerased, last_backup: backup, unconsolidated, unembedded }) {
  const waiting = unconsolidated === null ? "No model" : counted(unconsolidated, "conversation");
  return table(
    "Upkeep",
    ["What", "Now"],
    [
      ["Oldest data that waits for erasure", age(unerased, "None")],
      ["Last backup from this host", backup ? when(backup) : "Never"],
      ["Left for consolidation", waiting],
      ["Left to embed", unembedded === null ? "No embedder" : counted(unembedded, "event")],
    ],
  );
}

const retention = (policy) =>
  table(
    "Retention",
    ["Data", "Kept for"],
    [
      ...Object.entries(policy.kinds).map(([kind, seconds]) => [name(kind), age(seconds)]),
      ["Idle sessions", age(policy.idle_sessions, "No limit")],
      ["Older checkpoints", age(policy.checkpoints, "No limit")],
      ["Receipts", age(policy.receipts, "Their own ttl")],
    ],
  );

async function store() {
  let status;
  try {
    status = await get("status");
  } catch (error) {
    if (error.code !== "forbidden") throw error;
    return el("p.quiet", {}, "Lag concerns every tenant, so it needs an admin token with no user.");
  }
  const policy = await get("retention").catch((error) => {
    if (error.code !== "forbidden") throw error;
  });
  const log = status.log_up ? "Answers" : el("strong.bad", {}, "Does not answer");
  const shows = status.frozen_at ? when(status.frozen_at) : "The present";
  const row = (each) => [
    each.name ? name(each.name) : String(each.number),
    each.lag?.toLocaleString() ?? "Unknown",
    each.set_aside.toLocaleString(),
    each.halted ? el("strong.bad", {}, "Halted") : each.lag === 0 ? "Caught up" : "Catching up",
  ];
  return [
    table(
      "This server",
      ["Log", "Format", "On disk", "Shows"],
      [[log, status.format, size(status.size_bytes), shows]],
    ),
    upkeep(status),
    policy && retention(policy),
    table("Projections", ["Name", "Lag", "Set aside", "State"], status.projections.map(row)),
    status.shards !== null &&
      table(
        `Shards here: ${status.held.length} of ${status.shards}`,
        ["Shard", "Lag", "Set aside", "State", "On disk"],
        status.held.map((each) => [...row(each), size(each.size_bytes)]),
      ),
  ];
}

export const health = { results };

async function results(place) {
  const { users } = await get("usage", { user: scopeOf(place).user, limit: 10 }).catch((error) => {
    if (error.code === "outside_scope") return { users: [] };
    throw error;
  });
  const row = (each) => [
    name(each.user ?? "No user"),
    each.memories.toLocaleString(),
    size(each.bytes),
  ];
  return [
    await store(),
    users.length > 0 && table("Who stores most", ["User", "Memories", "Size"], users.map(row)),
  ];
}
