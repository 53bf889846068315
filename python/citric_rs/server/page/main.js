// Connects the controls to the conversation.
"use strict";

const api = new Api();
const conversation = new Conversation(api);
const settings = new SettingsPanel();
const views = [];
/** The `AbortController` of the reply under way. */
let running = null;

function show(turn) {
  const view = new TurnView(turn, retry);
  views.push(view);
  $("log").append(view.node);
  return view;
}

function removeLastTurn() {
  views.pop().node.remove();
  return conversation.turns.pop();
}

function save() {
  $("unsaved").hidden = conversation.save();
}

function setDraft(text) {
  $("message").value = text;
  storage.save("draft", text, { tabOnly: true });
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

async function ask(turn, params) {
  if ($("message").value.trim() === turn.question) setDraft("");
  conversation.turns.push(turn);
  save();
  const [view, controller] = [show(turn), new AbortController()];
  view.setRunning(true);
  view.node.scrollIntoView(false);
  setRunning(controller);
  try {
    await connect();
    await conversation.answer(turn, params, controller.signal, () => view.drawSoon());
  } catch (error) {
    if (!controller.signal.aborted) turn.error = error.message;
    // The question goes back for editing, unless New chat has erased it.
    if (turn.isUnanswered && views.includes(view)) setDraft($("message").value || turn.question);
  }
  view.setRunning(false);
  for (const each of views) each.showIfDropped();
  setRunning(null);
  save();
}

function send() {
  const question = $("message").value.trim();
  const params = question && !running && settings.read();
  if (!params) return;
  // An unanswered turn gives way, and hands on its note of the turns that it displaced.
  const { displaced = 0 } = conversation.turns.at(-1)?.isUnanswered ? removeLastTurn() : {};
  ask(Turn.of({ question, displaced }), params);
  $("message").focus();
}

function retry() {
  const params = !running && settings.read();
  if (!params) return;
  const { question, displaced } = removeLastTurn();
  ask(Turn.of({ question, displaced }), params);
}

/** Asked before each reply, since the server may have been restarted with another model. */
async function connect() {
  try {
    const { id, max_model_len: context } = await api.model();
    $("model").textContent = id;
    conversation.setContext(context);
  } catch (error) {
    $("model").textContent = error.message;
    if (error.needsKey) $("key").hidden = false;
    throw error;
  }
}

function useKey(key) {
  api.key = $("key").value = key;
  storage.save("key", key, { tabOnly: true });
  connect().catch(() => {}); // The header shows the failure.
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("message").oninput = () => storage.save("draft", $("message").value, { tabOnly: true });
$("key").onchange = () => useKey($("key").value);
$("stop").onclick = () => {
  running?.abort();
  $("message").focus();
};
$("clear").onclick = () => {
  running?.abort();
  while (views.length) removeLastTurn();
  save();
  $("message").focus();
};
// A reload cuts a reply off. What has come of it is kept, and the cut is no error.
addEventListener("beforeunload", () => running?.abort());
addEventListener("pagehide", () => running && save());

conversation.turns.forEach(show);
setDraft(storage.load("draft", ""));
useKey(storage.load("key", ""));
