// Sends a photo to the chosen model, and lists what comes back.
"use strict";

const FIRST_VALUES = 8;
const LONGEST_KEPT_SIDE = 2048;
const TALLEST_PICTURE = 560;

// This is the trial that is running or shown, with its model. Its photo and its reply are added when they come.
let trial = null;

function clearTrial(text = "") {
  trial = null;
  Object.assign(byId("outcome"), { textContent: text, className: "" });
  byId("picture").hidden = true;
  byId("found").replaceChildren();
  byId("outputs").replaceChildren();
}

// A result is shown only beside the files that gave it.
function showTrialOf(model) {
  byId("trial").hidden = !model?.takes_pictures;
  if (!trial || trial.model.revision === model?.revision) return;
  const isReplaced = model && keyOf(model) === keyOf(trial.model);
  clearTrial(isReplaced ? "The model has been loaded anew. Try the photo again." : "");
}

function listPredictions(list, predictions, depth = 0) {
  for (const prediction of predictions) {
    const item = add(list, "li", {}, `${nameOf(prediction)}: ${prediction.confidence.toFixed(2)}`);
    if (isDrawn(prediction)) item.style.setProperty("--swatch", cssColour(colourOf(prediction, depth)));
    if (prediction.predictions?.length) listPredictions(add(item, "ol"), prediction.predictions, depth + 1);
  }
}

function listOutputs(list, outputs) {
  const shown = (value) => (typeof value === "number" && !Number.isInteger(value) ? +value.toPrecision(5) : String(value));
  for (const { name, datatype, shape, data } of outputs) {
    const term = add(list, "dt");
    add(term, "strong", {}, name);
    add(term, "span", { class: "faint" }, ` ${datatype} [${shape.join(", ")}]`);
    const values = data.slice(0, FIRST_VALUES).map(shown);
    add(list, "dd", {}, [...values, ...(data.length > FIRST_VALUES ? ["…"] : [])].join(", "));
  }
}

function drawTrial() {
  if (!trial?.reply) return;
  const canvas = byId("picture");
  canvas.hidden = !trial.photo && !marksOf(trial.reply.predictions ?? []).length;
  drawResult(canvas, trial.photo, trial.reply, { width: byId("drop").offsetWidth, height: TALLEST_PICTURE });
}

async function tryPhoto(model, file) {
  if (!file || !model?.takes_pictures) return;
  clearTrial("Running…");
  const own = (trial = { model });
  const started = performance.now();
  try {
    const reply = await ask(`v1/${pathOf(model)}/predict`, { method: "POST", body: file });
    const took = Math.round(performance.now() - started);
    const photo = await uprightPhoto(file, reply, LONGEST_KEPT_SIDE);
    if (trial !== own) return;
    Object.assign(trial, { photo, reply });
    const result = reply.predictions ? `${reply.predictions.length || "Nothing"} found` : counted(reply.outputs.length, "output");
    byId("outcome").textContent = `${result} in ${took} ms${photo ? "" : ". This browser cannot show the picture itself."}`;
    listPredictions(byId("found"), reply.predictions ?? []);
    listOutputs(byId("outputs"), reply.outputs ?? []);
    drawTrial();
  } catch (error) {
    if (trial === own) Object.assign(byId("outcome"), { textContent: error.message, className: "failed" });
  }
}

new ResizeObserver(drawTrial).observe(byId("drop"));
