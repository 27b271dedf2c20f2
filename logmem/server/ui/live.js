// Following the store. A change never redraws the page: it marks its own card, and is counted.

import { send } from "./api.js";
import { button, counted, el } from "./dom.js";

const RETRY_MS = 2000;
// A stream that is silent may be healthy, so the server is also asked something now and then.
const CHECK_MS = 3000;
const CHECK_PATIENCE_MS = 5000;
const MARKS = { forgotten: "Forgotten since", revised: "Revised since" };

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export const identityOf = ({ user, agent, conversation, id }) =>
  JSON.stringify([user, agent, conversation, id]);

export function live(signal, onChange, refresh) {
  const state = el("span.live", { role: "status" });
  const offer = button("", refresh, { class: "offer primary", hidden: true });
  let [count, watched, watching, isStreaming, answers] = [0, undefined, null, null, true];

  function showState() {
    const words = isStreaming === null ? "" : isStreaming ? "Live" : "Reconnecting…";
    const text = answers ? words : "The server does not answer";
    if (state.textContent !== text) state.textContent = text;
    state.classList.toggle("up", Boolean(answers && isStreaming));
  }

  function note(change) {
    if (change && Object.hasOwn(MARKS, change.type)) {
      const selector = `[data-item="${CSS.escape(identityOf(change))}"]`;
      for (const card of document.querySelectorAll(selector))
        card.dataset.mark = MARKS[change.type];
    }
    if (onChange(change)) return;
    offer.textContent = change ? `Show ${counted(++count, "new change")}` : "Show what has changed";
    offer.hidden = false;
  }

  async function stream(scope, ended) {
    for (let isFirst = true; !ended.aborted; isFirst = false) {
      try {
        const response = await send("GET", "watch", scope, { signal: ended });
        isStreaming = true;
        showState();
        if (!isFirst) note(null);
        for await (const change of changesIn(response)) note(change);
      } catch {
        // Whatever cut the stream, the remedy is to try again.
      }
      if (ended.aborted) return;
      isStreaming = false;
      showState();
      await pause(RETRY_MS);
    }
  }

  async function check() {
    for (await pause(CHECK_MS); !signal.aborted; await pause(CHECK_MS)) {
      const asking = send("GET", "me", {}, { signal: AbortSignal.timeout(CHECK_PATIENCE_MS) });
      answers = await asking.then(Boolean, () => false);
      showState();
    }
  }

  // It follows the whole user, since their facts and lists change along with a conversation.
  function follow({ user = null }) {
    count = 0;
    offer.hidden = true;
    if (user === watched) return;
    watching?.abort();
    [watched, watching] = [user, new AbortController()];
    stream({ user }, AbortSignal.any([signal, watching.signal]));
  }

  check();
  return { state, offer, follow };
}

// EventSource cannot send a token, so the server-sent events are read here.
async function* changesIn(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("id: "))) {
      yield JSON.parse(event.slice(event.indexOf("\ndata: ") + "\ndata: ".length));
    }
  }
}
