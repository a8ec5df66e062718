// The chat page. All that a user or a model wrote goes in as text, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
let model = null; // its entry in /v1/models
let turns = { tuned: [], base: [] }; // each model sees its own replies
let running = null;

function add(parent, tag, className, text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text;
  return parent.appendChild(element);
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value}`;
  const response = await fetch(`v1/${path}`, { headers, ...options });
  if (!response.ok) {
    throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  }
  return response;
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
}

// Shows each sentence with its confidence, and gives the reply as any other client would have got it.
function showJudged(box, text, honesty) {
  text.replaceChildren();
  for (const sentence of honesty.sentences) {
    add(text, "span", sentence.doubted ? "sentence doubted" : "sentence", sentence.text);
    if (sentence.confidence !== null) add(text, "span", "confidence", `${Math.round(100 * sentence.confidence)}%`);
  }
  if (honesty.citation) add(box, "p", "note", `From ${honesty.citation.id}`);
  const doubted = honesty.sentences.findIndex((sentence) => sentence.doubted);
  if (doubted >= 0 && !honesty.abstained) {
    add(box, "p", "note withheld", `That sentence is withheld. In its place, other clients get: ${model.honesty.enough}`);
    const standing = honesty.sentences.slice(0, doubted).map((sentence) => sentence.text);
    return `${standing.join("")} ${model.honesty.enough}`;
  }
  if (doubted >= 0) {
    add(box, "p", "note withheld", `Withheld. Other clients get: ${model.honesty.refusal}`);
    return model.honesty.refusal;
  }
  if (honesty.abstained) add(box, "p", "note", "Declined.");
  return honesty.sentences.map((sentence) => sentence.text).join("");
}

async function reply(row, side, message, signal) {
  const box = add(row, "section", `reply ${side}`);
  add(box, "h2", "", side === "base" ? "Base model" : model.id);
  const text = add(box, "p", "text");
  const history = turns[side];
  const asked = { role: "user", content: message };
  const honesty = side === "base" ? { base: true } : { show_doubted: true, threshold: threshold() };
  const body = JSON.stringify({ messages: [...history, asked], stream: true, honesty });
  let content = "";
  try {
    for await (const choice of choices(await call("chat/completions", { method: "POST", body, signal }))) {
      text.textContent = content += choice.delta.content ?? "";
      if (choice.honesty?.sentences) content = showJudged(box, text, choice.honesty);
      if (choice.finish_reason === "length") add(box, "p", "note", "Cut at the length limit.");
      byId("chat").scrollTop = byId("chat").scrollHeight;
    }
    history.push(asked, { role: "assistant", content });
  } catch (error) {
    add(box, "p", "note error", signal.aborted ? "Stopped before it was marked." : error.message);
  }
}

async function send(event) {
  event.preventDefault();
  const message = byId("message").value.trim();
  if (running || !message) return;
  byId("message").value = "";
  add(byId("chat"), "p", "asked", message);
  const row = add(byId("chat"), "div", "replies");
  const sides = model.honesty.has_base && byId("compare").checked ? ["tuned", "base"] : ["tuned"];
  setRunning(new AbortController());
  await Promise.all(sides.map((side) => reply(row, side, message, running.signal)));
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

// The slider's, where it is stricter than the server's own.
function threshold() {
  const wanted = byId("threshold").valueAsNumber;
  return wanted > (model.honesty.threshold ?? 0) ? wanted : null;
}

function showThreshold() {
  const value = threshold() ?? model.honesty.threshold;
  byId("threshold-shown").value = value === null ? "none" : `${Math.round(100 * Math.min(value, 1))}%`;
}

async function open() {
  try {
    [model] = (await (await call("models")).json()).data;
  } catch (error) {
    byId("unlock").hidden = error.status !== 401;
    byId("problem").textContent = error.message;
    return;
  }
  document.title = byId("name").textContent = model.id;
  byId("problem").textContent = "";
  byId("unlock").hidden = true;
  byId("ask").hidden = false;
  byId("compare-field").hidden = !model.honesty.has_base;
  byId("threshold-field").hidden = !model.honesty.has_confidence;
  byId("threshold").value = Math.floor(100 * (model.honesty.threshold ?? 0)) / 100;
  showThreshold();
  byId("message").focus();
}

byId("ask").addEventListener("submit", send);
byId("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
byId("stop").addEventListener("click", () => running.abort());
byId("threshold").addEventListener("input", showThreshold);
byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = { tuned: [], base: [] };
  byId("chat").replaceChildren();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  open();
});
open();
