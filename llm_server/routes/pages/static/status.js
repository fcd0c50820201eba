// The status page: the Connect URLs, the try-it box and a key's quota. All use the public API.

const $ = (id) => document.getElementById(id);
const base = location.origin + document.documentElement.dataset.root;

// The browser knows this server's address even where a proxy does not pass it on.
for (const url of document.querySelectorAll("[data-path]")) {
  url.textContent = base.replace("http", url.dataset.scheme) + url.dataset.path;
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("A key holds only ASCII letters, digits and punctuation.");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(base + path, { headers, ...options }).catch(() => {
    throw new Error("The server could not be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

function say(id, text, isError = false) {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).classList.toggle("error", isError);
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

function show(message) {
  const thought = message.reasoning ?? message.reasoning_content;
  if (thought) $("reply").append(Object.assign(document.createElement("i"), { textContent: thought }));
  if (message.content) $("reply").append(message.content);
}

async function generate(signal) {
  const stream = $("try").dataset.streaming === "true";
  const messages = [{ role: "user", content: $("prompt").value }];
  const body = JSON.stringify({ model: $("model").value, messages, max_tokens: 512, stream });
  const response = await call("/v1/chat/completions", { method: "POST", body, signal });
  if (!stream) return show((await response.json()).choices[0].message);
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    const queued = line.match(/^: queued position=(\d+) wait=(\d+)s/);
    if (queued) {
      say("progress", `Number ${queued[1]} in the queue, about ${Math.max(queued[2], 1)} s to wait.`);
    } else if (line) {
      say("progress", "Writing…");
    }
    if (line.startsWith("data: ")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      show(event.choices[0].delta);
    }
  }
  throw new Error("The reply was cut off.");
}

let running = null;

$("send").addEventListener("click", (event) => {
  if (!running) return;
  event.preventDefault();
  running.abort();
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) $("try").requestSubmit();
});

$("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  running = new AbortController();
  $("reply").replaceChildren();
  $("send").textContent = "Stop";
  say("progress", "Sending…");
  try {
    await generate(running.signal);
    say("progress", "Done.");
  } catch (error) {
    const stopped = running.signal.aborted;
    say("progress", stopped ? "Stopped." : error.message, !stopped);
  }
  running = null;
  $("send").textContent = "Send";
});

function quotaFacts({ key, used, remaining }) {
  const count = (value) => value.toLocaleString("en");
  const share = (spent, left, limit) =>
    limit === null ? `${count(spent)} used, no limit` : `${count(left)} left of ${count(limit)}`;
  return {
    Priority: key.priority,
    Requests: share(used.uses, remaining.uses, key.max_uses),
    "Tokens today": share(used.tokens_today, remaining.tokens_today, key.daily_tokens),
    "Requests a minute": key.requests_per_minute ?? "no limit",
    "Requests at once": key.simultaneous ?? "the server's limit",
    Models: key.models.join(", ") || "all",
    Expires: key.expires_at === null ? "never" : new Date(key.expires_at * 1000).toLocaleString(),
  };
}

$("quota").addEventListener("submit", async (event) => {
  event.preventDefault();
  const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  try {
    const facts = Object.entries(quotaFacts(await (await call("/api/usage")).json()));
    $("quota-facts").replaceChildren(...facts.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
    say("quota-note", "This key is active.");
  } catch (error) {
    $("quota-facts").replaceChildren();
    say("quota-note", error.message, true);
  }
});
