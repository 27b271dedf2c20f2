// An agent with a memory, on the Vercel AI SDK. With `logmem serve` running:
//
//     npm install && LOGMEM_TOKEN=... npm start
//
// That generates logmem.d.ts from the server's OpenAPI document, checks this file, and runs it.

import assert from "node:assert/strict";
import { generateText, type ModelMessage } from "ai";
import { MockLanguageModelV3 } from "ai/test";
import createClient from "openapi-fetch";
import type { paths } from "./logmem.js";

const logmem = createClient<paths>({
  baseUrl: process.env.LOGMEM_URL ?? "http://127.0.0.1:8420",
  headers: { Authorization: `Bearer ${process.env.LOGMEM_TOKEN}` },
});

// A stand-in that knows only what its prompt says. Put your provider's model here.
const model = new MockLanguageModelV3({
  doGenerate: async ({ prompt }) => ({
    content: [
      { type: "text", text: JSON.stringify(prompt).includes("Lisbon") ? "In Lisbon." : "No idea." },
    ],
    finishReason: { unified: "stop", raw: "stop" },
    usage: {
      inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
      outputTokens: { total: 0, text: 0, reasoning: 0 },
    },
    warnings: [],
  }),
});

// The key makes it safe to send the same request again after a lost answer.
async function store(id: string, messages: ModelMessage[]) {
  const { error } = await logmem.POST("/v1/sessions/{id}/messages", {
    params: { path: { id }, header: { "Idempotency-Key": crypto.randomUUID() } },
    body: { messages },
  });
  assert.equal(error, undefined);
}

async function turn(session: string, text: string): Promise<string> {
  await store(session, [{ role: "user", content: text }]);
  const { data, error } = await logmem.POST("/v1/prompt", {
    body: { session, search_memory: true, profile_tokens: 500 },
  });
  assert.ok(data, error?.detail);
  const result = await generateText({ model, messages: data.messages as ModelMessage[] });
  await store(session, result.response.messages);
  return result.text;
}

await turn("monday", "I live in Lisbon");
const answer = await turn("friday", "Where do I live?");

// Named state, changed only if nobody else has changed it.
const path = { key: "profile" };
const first = await logmem.PUT("/v1/state/{key}", { params: { path }, body: { tier: "silver" } });
const unchanged = { path, header: { "If-Match": `"${first.data?.version}"` } };
const won = await logmem.PATCH("/v1/state/{key}", { params: unchanged, body: { tier: "gold" } });
const lost = await logmem.PATCH("/v1/state/{key}", { params: unchanged, body: { tier: "tin" } });
assert.deepEqual(won.data?.value, { tier: "gold" });
assert.equal(lost.error?.code, "precondition_failed");

console.log(answer);
