// The status page's "Try it".

import { $, call, say, setup } from "./api.js";
import { checkKey, pointToKey } from "./key_card.js";
import { pickedModel } from "./picker.js";

const MAX_TOKENS = 512;
const DOUBLE_CLICK_MS = 500;

let running = null;
let sentAt = 0;
let countdown = null;

function progress(text, isError = false) {
  clearTimeout(countdown);
  say("progress", text, isError);
}

function countDown(position, seconds) {
  progress(`Number ${position} in the queue, about ${Math.max(seconds, 1)} s to wait.`);
  countdown = setTimeout(countDown, 1000, position, seconds - 1);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    yield* lines;
  }
}

// Returns why the reply ended, if it has.
function show({ model, choices: [choice] }) {
  const message = choice.delta ?? choice.message;
  if (message.reasoning) {
    $("reasoning").hidden = false;
    $("thoughts").append(message.reasoning);
  }
  if (message.content) $("reply").append(message.content);
  say("answerer", `Answered by ${model}.`);
  return choice.finish_reason;
}

async function generate(signal) {
  const { stream } = setup();
  const messages = [{ role: "user", content: $("prompt").value }];
  const body = JSON.stringify({ messages, max_tokens: MAX_TOKENS, stream });
  // In the URL, a model that has just gone is refused. In the body, the only one left would answer.
  const model = (await pickedModel()).split("/").map(encodeURIComponent).join("/");
  const response = await call(`/api${model && `/${model}`}/v1/chat/completions`, { method: "POST", body, signal });
  if (!stream) return show(await response.json());
  let ending = null;
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return ending;
    const queued = line.match(/^: queued position=(\d+) wait=(\d+)s/);
    if (queued) countDown(queued[1], Number(queued[2]));
    else if (line) progress("Writing…");
    if (line.startsWith("data: ")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      ending = show(event) ?? ending;
    }
  }
  throw new Error("The reply was cut off.");
}

// The server would take an unknown key for none, and say nothing.
async function tryPrompt(signal) {
  const objection = await checkKey();
  if (objection) throw Object.assign(new Error(objection), { status: 401 });
  try {
    const isCapped = (await generate(signal)) === "length";
    progress(isCapped ? `The reply reached its limit, and is cut. This box allows up to ${MAX_TOKENS} tokens.` : "Done.");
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
  try {
    await tryPrompt(running.signal);
  } catch (error) {
    const stopped = running.signal.aborted;
    progress(stopped ? "Stopped." : error.message, !stopped);
    if (error.status === 401) pointToKey(error.message);
  }
  running = null;
  $("send").textContent = "Send";
});
