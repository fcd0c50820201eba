// What every page may use: parts that refresh themselves, copy buttons and careful forms.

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
    if (html !== null) refresh(part, new DOMParser().parseFromString(html, "text/html").body);
  }
}

function refresh(part, fresh) {
  for (const piece of fresh.querySelectorAll("template[data-into]")) {
    morph(document.getElementById(piece.dataset.into), piece.content);
    piece.remove();
  }
  const rows = pointedAt?.matches(":hover") && pointedAt.querySelector("tbody");
  if (rows) updateInPlace(rows, fresh.querySelectorAll("[data-steady] tbody tr"));
  else morph(part, fresh);
  part.dispatchEvent(new Event("refreshed", { bubbles: true }));
}

// Nothing may move under a pointer that is on its way to a button.
let pointedAt = null;
document.addEventListener("pointermove", (event) => {
  pointedAt = event.pointerType === "touch" ? null : event.target.closest?.("[data-steady]");
});

function updateInPlace(rows, freshRows) {
  const unseen = new Map([...freshRows].map((row) => [row.id, row]));
  for (const row of rows.children) {
    if (unseen.has(row.id)) update(row, unseen.get(row.id));
    else markEnded(row);
    unseen.delete(row.id);
  }
  rows.append(...unseen.values());
}

function markEnded(row) {
  row.className = "ended";
  Object.assign(row.querySelector(".badge"), { className: "badge", textContent: "ended" });
  row.querySelector("button").disabled = true;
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

// A form that is on its way is not sent again, until it is clear that it got lost.
const sentAt = new WeakMap();
const PATIENCE_MS = 10000;

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  const question = form.dataset.confirm ?? (matchMedia("(hover: none)").matches && form.dataset.confirmTouch);
  const isOnItsWay = event.timeStamp - sentAt.get(form) < PATIENCE_MS;
  if (isOnItsWay || (question && !confirm(question))) event.preventDefault();
  else sentAt.set(form, event.timeStamp);
});

// The second half of a double click may land on the next page's button.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
});

// The browser knows this server's address even where a proxy does not pass it on.
for (const url of document.querySelectorAll("[data-path]")) {
  const base = location.origin + document.documentElement.dataset.root;
  url.textContent = base.replace("http", url.dataset.scheme) + url.dataset.path;
}

// Or reloading the page that shows a new key would send its form again.
const once = document.querySelector("[data-shown-once]");
if (once) history.replaceState(null, "", once.dataset.shownOnce);
