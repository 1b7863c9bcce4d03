// What the trials of text and speech share. Their fields are never rebuilt, so what is typed outlives each update.
"use strict";

const TASK_TITLES = {
  embeddings: "Try some texts",
  rerank: "Try a query",
  generation: "Try a chat",
  transcription: "Try a recording",
  speech: "Try the voice",
};

// This is the version whose task is offered.
let offered = null;
// This controls the request that is under way.
let running = null;

function setOutcome(text, hasFailed = false) {
  setText(byId("task-outcome"), text);
  byId("task-outcome").className = hasFailed ? "failed" : "";
}

// Ends the request that is under way, and removes all results.
function clearTask(text = "") {
  running?.abort();
  running = null;
  for (const player of byId("player").children) URL.revokeObjectURL(player.src);
  for (const result of document.querySelectorAll(".result")) result.replaceChildren();
  setOutcome(text);
}

// These routes name no version, so a task is offered only while no other version of the model could answer.
// A result is shown only beside the files that gave it.
function showTaskOf(model, models) {
  const isAlone = models.filter((each) => each.name === model?.name && each.state === "READY").length === 1;
  const next = model?.task && isAlone ? model : null;
  if (offered && offered.revision !== next?.revision) {
    const hasResult = next && keyOf(next) === keyOf(offered) && byId("task-outcome").textContent;
    clearTask(hasResult ? "The model has been loaded anew. Try it again." : "");
  }
  offered = next;
  byId("task").hidden = !model?.task;
  byId("task-withheld").hidden = isAlone;
  setText(byId("task-title"), TASK_TITLES[model?.task] ?? "");
  for (const form of document.querySelectorAll("[data-task]")) form.hidden = form.dataset.task !== offered?.task;
}

// `request` takes the model's name and a signal. `showResult` takes what it gives, and returns the outcome in words.
async function runTask(request, showResult) {
  clearTask("Running…");
  const own = (running = new AbortController());
  const started = performance.now();
  try {
    const result = await request(offered.name, own.signal);
    if (running === own) setOutcome(`${showResult(result)} in ${Math.round(performance.now() - started)} ms`);
  } catch (error) {
    if (running === own) setOutcome(error.message, true);
  }
  if (running === own) running = null;
}

function addRow(figure, ...texts) {
  const row = add(byId("task-rows"), "li");
  add(row, "span", { class: "figure" }, figure);
  const holder = add(row, "div", { class: "texts" });
  for (const text of texts) add(holder, "div", { dir: "auto" }, text);
}

function onSubmit(id, handle) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    handle();
  };
}
