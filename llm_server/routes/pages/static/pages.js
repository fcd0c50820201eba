// What every page may use: parts that refresh themselves, copy buttons and confirmations.

const sleep = (seconds) => new Promise((wake) => setTimeout(wake, seconds * 1000));

// Changes only what differs, so that focus, a selection and a half-made click survive.
function morph(old, fresh) {
  const ids = new Set([...fresh.children].map((child) => idOf(child)));
  for (const child of [...old.children]) if (idOf(child) && !ids.has(idOf(child))) child.remove();
  old.normalize();
  let current = old.firstChild;
  for (const wanted of [...fresh.childNodes]) {
    const match = idOf(wanted) ? [...old.children].find((child) => idOf(child) === idOf(wanted)) : current;
    if (match?.nodeName !== wanted.nodeName || idOf(match) !== idOf(wanted)) {
      old.insertBefore(wanted, current);
      continue;
    }
    if (match === current) current = current.nextSibling;
    else old.insertBefore(match, current);
    update(match, wanted);
  }
  while (current) {
    const next = current.nextSibling;
    current.remove();
    current = next;
  }
}

// Not `node.id`: on a form, that is its field of that name.
const idOf = (node) => node.getAttribute?.("id") ?? null;

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.data = fresh.data);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  morph(old, fresh);
}

async function keepFresh(part) {
  for (;;) {
    await sleep(part.dataset.seconds);
    if (document.hidden || document.querySelector("#paused:checked")) continue;
    const html = await fetchPart(part.dataset.live);
    document.querySelector("#stale").hidden = html !== null;
    if (html !== null) morph(part, new DOMParser().parseFromString(html, "text/html").body);
  }
}

async function fetchPart(url) {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(10000) });
    if (response.status === 401) location.reload(); // signed out meanwhile
    return response.ok ? await response.text() : null;
  } catch {
    return null;
  }
}

async function copy(button) {
  const source = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(source.textContent);
  } catch {
    // Plain HTTP has no clipboard API.
    getSelection().selectAllChildren(source);
    if (!document.execCommand("copy")) return;
  }
  button.textContent = "Copied";
  await sleep(2);
  button.textContent = "Copy";
}

document.querySelectorAll("[data-live]").forEach(keepFresh);

for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", () => copy(button));
}

for (const form of document.querySelectorAll("[data-confirm]")) {
  form.addEventListener("submit", (event) => confirm(form.dataset.confirm) || event.preventDefault());
}

// Or reloading the page that shows a new key would issue another.
const once = document.querySelector("[data-shown-once]");
if (once) history.replaceState(null, "", once.dataset.shownOnce);
