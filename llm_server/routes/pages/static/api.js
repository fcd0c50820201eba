// What the status page's two forms share: the public API, called with the key in the key box.

export const $ = (id) => document.getElementById(id);
export const typedKey = () => $("key").value.trim();

const failure = (message, status, code) => Object.assign(new Error(message), { status, code });

export async function call(path, options = {}) {
  const key = typedKey();
  if (/[^ -~]/.test(key)) throw failure("A key holds only ASCII letters, digits and punctuation.", 401);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(document.documentElement.dataset.root + path, { headers, ...options }).catch(() => {
    throw failure("The server could not be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw failure(body?.error?.message ?? `The server answered with status ${response.status}.`, response.status, body?.error?.code);
}

export function say(id, text, isError = false) {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).classList.toggle("error", isError);
}

// The server's settings and models, as of the latest refresh.
export const setup = () => JSON.parse($("intro").dataset.setup);
