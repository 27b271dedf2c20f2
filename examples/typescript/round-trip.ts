// With `logmem serve` running:  npm install && LOGMEM_TOKEN=... npm start
// That generates logmem.d.ts from the server's OpenAPI document, checks this file, and runs it.

import assert from "node:assert/strict";
import createClient from "openapi-fetch";
import type { paths } from "./logmem.js";

const logmem = createClient<paths>({
  baseUrl: process.env.LOGMEM_URL ?? "http://127.0.0.1:8420",
  headers: { Authorization: `Bearer ${process.env.LOGMEM_TOKEN}` },
});

await logmem.POST("/v1/memories", { body: { content: "Lives in Berlin", key: "home" } });
await logmem.POST("/v1/memories", {
  params: { header: { "Idempotency-Key": crypto.randomUUID() } },
  body: { content: "Moved to Lisbon", key: "home" },
});
const found = await logmem.POST("/v1/recall", { body: { query: "where does she live?" } });
assert.equal(found.data?.items[0].content, "Moved to Lisbon", found.error?.detail);

const path = { key: "profile" };
const first = await logmem.PUT("/v1/state/{key}", { params: { path }, body: { tier: "silver" } });
const unchanged = { path, header: { "If-Match": `"${first.data?.version}"` } };
const won = await logmem.PATCH("/v1/state/{key}", { params: unchanged, body: { tier: "gold" } });
const lost = await logmem.PATCH("/v1/state/{key}", { params: unchanged, body: { tier: "tin" } });
assert.deepEqual(won.data?.value, { tier: "gold" });
assert.equal(lost.error?.code, "precondition_failed");

console.log(found.data?.items[0].content);
