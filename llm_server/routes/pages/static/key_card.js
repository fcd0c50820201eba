// "Your key": it follows the key box, and what the key has used.

import { $, call, say, setup, typedKey } from "./api.js";

const HINT = $("quota-note").textContent;
const TYPING_MS = 400;
const SETTLING_MS = 2000;

const count = (value) => value.toLocaleString("en");
const when = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function facts({ key, used, remaining, credit }) {
  const share = (spent, left, limit) =>
    limit === null ? `${count(spent)} used, no limit` : `${count(left)} left of ${count(limit)}`;
  return {
    ...(key.tier && { Tier: key.tier }),
    Priority: key.priority,
    Requests: share(used.uses, remaining.uses, key.max_uses),
    "Tokens today": share(used.tokens_today, remaining.tokens_today, key.daily_tokens),
    ...(credit && { "Credit from lending": `${count(credit.balance)} tokens left, of ${count(credit.earned)} earned` }),
    "Requests a minute": key.requests_per_minute ?? "no limit",
    "Requests at once": key.simultaneous ?? "the server's limit",
    Models: key.models.join(", ") || "all",
    Expires: key.expires_at === null ? "never" : when(key.expires_at),
    ...(key.lent !== null && { "Lenders may read prompts": key.lent ? "you have agreed" : "no" }),
    ...(key.no_log && { "Prompts and replies": "not stored" }),
  };
}

function hindrance({ key, used, remaining, renews_at, credit }) {
  if (used.uses >= (key.max_uses ?? Infinity)) {
    return "This key is spent: it has made all its requests, and they do not renew. Ask the admin for more.";
  }
  if (credit?.balance) return null;
  if (used.tokens_today >= (key.daily_tokens ?? Infinity)) {
    return `This key is spent for today. Its tokens renew on ${when(renews_at)}.`;
  }
  const isTaken = remaining.uses === 0 || remaining.tokens_today === 0;
  return isTaken ? "What is left of this key is set aside for its running requests." : null;
}

function show(note, isError, usage) {
  const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  const pairs = Object.entries(usage ? facts(usage) : {});
  $("quota-facts").replaceChildren(...pairs.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
  say("quota-note", note, isError);
}

function nextStep() {
  if (!typedKey()) return "This server needs a key. Paste yours under “Your key”, or ask the admin for an invite.";
  const otherwise = setup().needsKey ? "ask the admin for a new one" : "empty the box to go without a key";
  return `Check that all of it is pasted under “Your key”, or ${otherwise}.`;
}

let timer = null;

// Returns why a prompt should not be sent with what is in the key box, if there is a reason.
export async function checkKey() {
  clearTimeout(timer);
  const key = typedKey();
  if (!key) {
    show(HINT, false);
    return setup().needsKey ? nextStep() : null;
  }
  try {
    const usage = await (await call("/api/usage")).json();
    if (key !== typedKey()) return checkKey();
    const note = hindrance(usage);
    show(note ?? "This key is active.", Boolean(note), usage);
    if (usage.in_progress.uses) checkIn(SETTLING_MS);
    return null;
  } catch (error) {
    if (key !== typedKey()) return checkKey();
    const hasEnded = ["revoked_api_key", "expired_api_key"].includes(error.code);
    const advice = hasEnded ? "Make a new one under “My account”, or ask the admin." : nextStep();
    const note = error.status === 401 ? `${error.message} ${advice}` : error.message;
    show(note, true);
    return error.status < 500 ? note : null;
  }
}

export function pointToKey(note) {
  say("quota-note", note, true);
  $("key").focus();
}

function checkIn(milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(checkKey, milliseconds);
}

$("key").addEventListener("input", () => {
  show(HINT, false);
  checkIn(TYPING_MS);
});

$("quota").addEventListener("submit", (event) => {
  event.preventDefault();
  checkKey();
});
