// The model picker: the chat models that the key in the key box may use.

import { $, call, say, setup } from "./api.js";

let chosen = null; // by the visitor, whose choice is never swapped for another
let shownFor = null;

async function usableModels() {
  try {
    const { data } = await (await call("/v1/models")).json();
    return data.map((model) => model.id).filter((name) => setup().models.includes(name));
  } catch {
    return setup().models;
  }
}

async function follow() {
  const situation = $("intro").dataset.setup + $("key").value;
  if (situation === shownFor) return;
  shownFor = situation;
  const names = await usableModels();
  if (situation !== shownFor) return;
  const before = $("model").value;
  const options = names.map((name) => new Option(name, name));
  const isGone = chosen && !names.includes(chosen);
  if (isGone) options.push(Object.assign(new Option(`${chosen} (not available)`, chosen), { disabled: true }));
  $("model").replaceChildren(...(options.length ? options : [new Option("The default", "")]));
  $("model").value = chosen ?? (names.includes(setup().usual) ? setup().usual : (names[0] ?? ""));
  const now = $("model").value;
  if (before && now && now !== before) {
    const why = names.includes(before) ? "The default model has changed" : `${before} is not available to you now`;
    say("picker-note", `${why}, so ${now} is picked.`);
  }
}

export async function pickedModel() {
  await follow();
  const option = $("model").selectedOptions[0];
  if (option.disabled) throw new Error(`${option.value} is not available now. Pick another model.`);
  return option.value;
}

$("model").addEventListener("change", () => {
  chosen = $("model").value;
  say("picker-note", "");
});
document.addEventListener("refreshed", follow);
follow();
