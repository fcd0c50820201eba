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
  if (old === held && old.querySelector("[data-item]")) return updateInPlace(old, fresh);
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
  held = pointer && document.elementFromPoint(...pointer)?.closest("[data-steady]");
  if (!part.contains(held)) held = null;
  const heights = new Map(boxesToHold().map((box) => [box, box.getBoundingClientRect().height]));
  morph(part, fresh);
  for (const [box, height] of heights) {
    box.classList.add("held");
    box.style.height = `${height}px`;
  }
  part.dispatchEvent(new Event("refreshed", { bubbles: true }));
}

// Nothing may move under a pointer that is on its way to a button. A page that has just been loaded
// hears of the pointer only when it moves, so the last page leaves word of where it was.
let pointer = JSON.parse(sessionStorage.getItem("pointer"));
let held = null; // the list under the pointer

function notePointer(place) {
  pointer = place;
  if (location.pathname.includes("/admin")) sessionStorage.setItem("pointer", JSON.stringify(place));
}

document.addEventListener("pointermove", (event) => notePointer(event.pointerType === "touch" ? null : [event.clientX, event.clientY]));
document.documentElement.addEventListener("pointerleave", () => notePointer(null));

function boxesToHold() {
  if (!held) return [];
  const parts = [...held.parentElement.children];
  return [...parts.slice(0, parts.indexOf(held)), ...held.querySelectorAll(":scope > [data-item]")];
}

// Items keep their places: one that has gone is marked, and new ones come last.
function updateInPlace(list, fresh) {
  const items = [...list.querySelectorAll("[data-item]")];
  const unseen = new Map([...fresh.querySelectorAll("[data-item]")].map((item) => [item.id, item]));
  for (const item of items) {
    if (unseen.has(item.id)) update(item, unseen.get(item.id));
    else markEnded(item);
    unseen.delete(item.id);
  }
  items.at(-1).after(...unseen.values());
}

function markEnded(item) {
  item.classList.add("ended");
  Object.assign(item.querySelector(".badge"), { className: "badge", textContent: "ended" });
  for (const button of item.querySelectorAll("button")) button.disabled = true;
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
