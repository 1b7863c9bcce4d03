// Asks the daemon. The token is kept for this tab alone, and is only ever sent in a header.
"use strict";

// The daemon's token is printable ASCII that fits a header. Anything else is wrong, and could not be sent.
const POSSIBLE_TOKEN = /^[ -~]{1,30000}$/;
const STRING_OR_NOT_FINITE = /("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity/g;

const pathOf = (model) => `models/${encodeURIComponent(model.name)}/versions/${model.version}`;

let token = "";
try {
  token = sessionStorage.getItem("token") ?? "";
} catch {
  // A browser that blocks storage asks for the token at each reload.
}

function keepToken(typed) {
  token = typed.trim();
  try {
    sessionStorage.setItem("token", token);
  } catch {
    // It lasts until the next reload.
  }
}

function whyTokenIsWrong() {
  if (!token) return "";
  const isPlain = !/[^ -~]/.test(token);
  return isPlain ? "That token is wrong." : "That token is wrong: it has a character that no token has, such as a curly quote.";
}

// Tensors have NaN and Infinity bare, which JSON lacks. They become strings.
function parsed(text) {
  return JSON.parse(text.replace(STRING_OR_NOT_FINITE, (match, string) => string ?? `"${match}"`));
}

// An error has a `status` only if the daemon itself has answered, and not a proxy in front of it.
async function askForReply(path, options = {}) {
  const headers = POSSIBLE_TOKEN.test(token) ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(path, { ...options, headers: { ...options.headers, ...headers } }).catch(() => {
    throw new Error("The daemon does not answer.");
  });
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => null);
  if (!refusal?.error) throw new Error(`The answer is HTTP ${reply.status}.`);
  throw Object.assign(new Error(refusal.error.message ?? refusal.error), { status: reply.status });
}

async function askForText(path, options) {
  return (await askForReply(path, options)).text();
}

async function ask(path, options) {
  return parsed(await askForText(path, options));
}

function postJson(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return askForReply(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

function brokenOff() {
  throw new Error("The answer has broken off.");
}

// Gives the server-sent events of a reply, as a list of those that have arrived together. One with an error is thrown.
async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(brokenOff);
    if (done) brokenOff();
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    const texts = parts.map((part) => part.slice("data: ".length));
    const events = texts.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    yield events.filter((event) => !event.error);
    if (events.at(-1)?.error) throw new Error(events.at(-1).error.message);
    if (texts.includes("[DONE]")) return;
  }
}
