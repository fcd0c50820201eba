// The status page's "Try it".

import { $, call, say, setup } from "./api.js";
import { checkKey, pointToKey } from "./key_card.js";
import { pickedModel } from "./picker.js";

const MAX_TOKENS = 512;
const DOUBLE_CLICK_MS = 500;
const SILENCE_MS = 15000;
const TEMPLATE_TOKENS = 16;

let running = null;
let sentAt = 0;
let countdown = null;
let silence = null;

function progress(text, isError = false) {
  clearTimeout(countdown);
  say("progress", text, isError);
}

function countDown(position, seconds) {
  const isGuess = JSON.parse($("intro").dataset.guesses).includes($("model").value);
  const wait = Math.max(seconds, 1);
  const span = isGuess ? `perhaps ${Math.ceil(wait / 2)} to ${5 * wait}` : `about ${wait}`;
  progress(`Number ${position} in the queue, ${span} s to wait.`);
  countdown = setTimeout(countDown, 1000, position, seconds - 1);
}

// A stream that waits hears from the server every few seconds.
function expectNews() {
  clearTimeout(silence);
  if (setup().stream) silence = setTimeout(progress, SILENCE_MS, "The server has stopped answering. Wait, or press Stop.", true);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  const read = () => reader.read().catch(() => ({ done: true }));
  for (let part = await read(); !part.done; part = await read()) {
    expectNews();
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    yield* lines;
  }
}

// Returns what the event says of the reply's end.
function show({ model, usage, choices: [choice] }) {
  if (!choice) return { usage };
  const message = choice.delta ?? choice.message;
  if (message.reasoning) {
    $("reasoning").hidden = false;
    $("thoughts").append(message.reasoning);
  }
  if (message.content) $("reply").append(message.content);
  say("answerer", `Answered by ${model}.`);
  return choice.finish_reason && { reason: choice.finish_reason, model, usage };
}

function lastWord({ reason, model, usage }) {
  if (reason !== "length") return "Done.";
  const { completion_tokens: tokens, total_tokens: total } = usage;
  const context = setup().contexts[setup().models.indexOf(model)] ?? Infinity;
  const why =
    tokens >= MAX_TOKENS ? `This box allows up to ${MAX_TOKENS} tokens.`
    : total + TEMPLATE_TOKENS >= context ? `The model's context of ${context} tokens is full.`
    : `The server allows you ${tokens} tokens for it.`;
  return `The reply reached its limit, and is cut. ${why}`;
}

async function generate(signal) {
  const { stream } = setup();
  const messages = [{ role: "user", content: $("prompt").value }];
  const body = JSON.stringify({ messages, max_tokens: MAX_TOKENS, stream, ...(stream && { stream_options: { include_usage: true } }) });
  // In the URL, a model that has just gone is refused. In the body, the only one left would answer.
  const model = (await pickedModel()).split("/").map(encodeURIComponent).join("/");
  const response = await call(`/api${model && `/${model}`}/v1/chat/completions`, { method: "POST", body, signal });
  if (!stream) return show(await response.json());
  const ending = {};
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return ending;
    const queued = line.match(/^: queued position=(\d+) wait=(\d+)s/);
    if (queued) countDown(queued[1], Number(queued[2]));
    else if (line) progress("Writing…");
    if (line.startsWith("data: ")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      Object.assign(ending, show(event));
    }
  }
  throw new Error("The connection to the server broke, so the reply is cut off.");
}

// The server would take an unknown key for none, and say nothing.
async function tryPrompt(signal) {
  const objection = await checkKey();
  if (objection) throw Object.assign(new Error(objection), { status: 401 });
  try {
    progress(lastWord(await generate(signal)));
  } finally {
    checkKey();
  }
}

$("send").addEventListener("click", (event) => {
  const isHasty = running && event.timeStamp - sentAt < DOUBLE_CLICK_MS && !$("reply").hasChildNodes();
  const isSecondClick = event.detail > 1 || isHasty;
  if (running || isSecondClick) event.preventDefault();
  if (!isSecondClick) running?.abort();
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) $("try").requestSubmit();
});

$("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  running = new AbortController();
  sentAt = event.timeStamp;
  $("reply").replaceChildren();
  $("thoughts").replaceChildren();
  $("reasoning").hidden = true;
  $("answerer").replaceChildren();
  $("send").textContent = "Stop";
  progress("Sending…");
  expectNews();
  try {
    // Stop must work at once, also while the check of the key hangs.
    const stopped = new Promise((_, reject) => running.signal.addEventListener("abort", reject));
    await Promise.race([tryPrompt(running.signal), stopped]);
  } catch (error) {
    const stopped = running.signal.aborted;
    progress(stopped ? "Stopped." : error.message, !stopped);
    if (error.status === 401) pointToKey(error.message);
  }
  clearTimeout(silence);
  running = null;
  $("send").textContent = "Send";
});
