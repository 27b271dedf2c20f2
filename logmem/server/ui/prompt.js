// Trying a prompt: what this user's agent would be given for an input. Nothing is stored.

import { post, scopeOf, session, unless } from "./api.js";
import { contentOf } from "./content.js";
import { el, empty, field, form } from "./dom.js";
import { go, within } from "./place.js";

const BUDGET = 4096;
const PROFILE_SHARE = 1 / 8;

const budgetOf = (place) => Number(place.budget) || BUDGET;

export const prompt = {
  controls(place) {
    const input = field("What the user says", place.input, { class: "wide" });
    const budget = field("Token budget", budgetOf(place), {
      type: "number",
      min: 1,
      required: true,
    });
    const build = () => go(within({ input: input.value || null, budget: budget.value }));
    return form("Build", build, input, el("label.row", {}, "Tokens", budget));
  },

  async results(place) {
    if (!place.input) {
      return empty(
        "Try a prompt",
        "Choose a user, and a conversation if you want its turns too. Then type an input.",
      );
    }
    const budget = budgetOf(place);
    const body = {
      input: place.input,
      session: place.conversation ?? session.me.conversation,
      search_memory: true,
      max_tokens: budget,
      profile_tokens: Math.floor(budget * PROFILE_SHARE),
    };
    const asking = post("prompt", { ...scopeOf(place), conversation: null }, body);
    const answer = await unless(["outside_scope"], asking);
    if (!answer) throw new Error("choose a user, since a prompt draws on only one");
    const { turns, tokens } = answer;
    const used = `${tokens.toLocaleString()} of ${budget.toLocaleString()} tokens`;
    return [
      el(
        "p.row.quiet",
        {},
        el("meter", { max: budget, value: tokens, "aria-label": "Tokens used" }),
        used,
      ),
      el(
        "ol.cards",
        {},
        turns.map((turn) => el("li.card", {}, contentOf({ turn }))),
      ),
    ];
  },
};
