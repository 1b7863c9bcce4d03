// Tries a language model. The conversation is what the list of turns shows.
"use strict";

// A model with no chat template seldom ends its text by itself.
const MOST_PLAIN_TOKENS = 256;
const STREAMED = { stream: true, stream_options: { include_usage: true } };

// These are the revisions that have turned out to have no chat template.
const plainRevisions = new Set();

// A model with no chat template goes on from the last message alone.
async function askForAnswer({ name: model, revision }, messages, signal) {
  if (!plainRevisions.has(revision)) {
    try {
      return await postJson("v1/chat/completions", { model, messages, ...STREAMED }, signal);
    } catch (error) {
      if (error.status !== 400 || !error.message.includes("no chat template")) throw error;
      plainRevisions.add(revision);
    }
  }
  const prompt = messages.at(-1).content;
  return postJson("v1/completions", { model, prompt, max_tokens: MOST_PLAIN_TOKENS, ...STREAMED }, signal);
}

// Until the daemon states the number of tokens, at the end, each piece of text counts as one.
async function readAnswer(reply, turn, progress) {
  let first = null;
  for await (const events of eventsOf(reply)) {
    for (const { choices: [choice], usage } of events) {
      const text = choice?.delta?.content ?? choice?.text;
      if (text) turn.append(text);
      progress.tokens = usage?.completion_tokens ?? progress.tokens + (text ? 1 : 0);
      progress.isExact = Boolean(usage);
      progress.isCut ||= choice?.finish_reason === "length";
    }
    if (!progress.tokens) continue;
    // The rate leaves out the time for reading the prompt.
    const time = performance.now();
    first ??= { time, tokens: progress.tokens };
    if (time > first.time) progress.rate = (1e3 * (progress.tokens - first.tokens)) / (time - first.time);
  }
}

function progressText({ tokens, isExact, isCut, rate }, isPlain) {
  const count = `${isExact ? "" : "About "}${counted(tokens, "token")}`;
  return [
    rate ? `${count}, ${rate.toFixed(1)} tokens a second.` : `${count}.`,
    isCut && "The answer has reached the limit of its length.",
    isPlain && "The model has no chat template, so it continues each message by itself.",
  ].filter(Boolean).join(" ");
}

function showAnswering(isAnswering) {
  const [leaving, coming] = isAnswering ? ["send", "stop"] : ["stop", "send"];
  if (document.activeElement === byId(leaving)) byId("message").focus();
  byId(leaving).hidden = true;
  byId(coming).hidden = false;
  byId("turns").setAttribute("aria-busy", isAnswering);
}

// A message that has got no answer leaves the conversation, and goes back into its field.
function takeBack(question, answer) {
  byId("message").value = [question.textContent, byId("message").value].filter(Boolean).join("\n");
  question.remove();
  answer.remove();
}

async function sendMessage() {
  if (running) return;
  const own = (running = new AbortController());
  const model = offered;
  const turns = byId("turns");
  const question = add(turns, "li", { class: "user", dir: "auto" }, byId("message").value);
  const messages = [...turns.children].map((turn) => ({ role: turn.className, content: turn.textContent }));
  const answer = add(turns, "li", { class: "assistant", dir: "auto" });
  const progress = { tokens: 0 };
  const report = () => progressText(progress, plainRevisions.has(model.revision));
  byId("message").value = "";
  setOutcome("Running…");
  showAnswering(true);
  try {
    await readAnswer(await askForAnswer(model, messages, own.signal), answer, progress);
    if (running === own) setOutcome(report());
  } catch (error) {
    if (!answer.textContent) takeBack(question, answer);
    if (running === own && own.signal.aborted) setOutcome(progress.tokens ? `Stopped. ${report()}` : "Stopped.");
    else if (running === own) setOutcome(error.message, true);
  }
  if (running === own) running = null;
  showAnswering(false);
}

onSubmit("generation", sendMessage);
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = () => clearTask();
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("generation").requestSubmit();
};
