// Polls the daemon's status, and decides what the page shows.
"use strict";

const POLL_MS = 1000;
// After this long with no answer, the page says so. It still waits for that answer, since the link may only be slow.
const PATIENCE_MS = 3000;
const GIVE_UP_MS = 20_000;

// This is the last status that came, with its `time`.
let latest = null;
// While polls fail, this has the time when the first of them was sent, and the last error if there is one.
let outage = null;
let wantsToken = false;
let chosenKey = null;
// This is the poll that is under way.
let polling = null;

const chosenModel = () => latest?.models.find((model) => keyOf(model) === chosenKey);
const servedModel = () => (chosenModel()?.state === "READY" ? chosenModel() : undefined);
const showsMetrics = () => location.hash === "#metrics";

function summaryText() {
  if (!latest) return "";
  if (outage) return latest.version;
  const served = latest.models.filter((model) => model.state === "READY").length;
  const failed = latest.models.filter((model) => model.failed).length;
  return [
    latest.version,
    latest.ready ? "ready" : "not ready",
    `${counted(served, "version")} served${failed ? `, ${failed} failed` : ""}`,
    `${memorySize(latest.memory_reserved_bytes)} of ${memorySize(latest.memory_limit_bytes)} reserved`,
  ].join(" · ");
}

function alarmText() {
  if (!outage) return wantsToken ? whyTokenIsWrong() : "";
  const since = timeOf(outage.since);
  const what = outage.error?.status ? `Refused since ${since}: ${outage.error.message}.` : `Not answering since ${since}.`;
  return latest ? `${what} What is shown is stale: it is from ${timeOf(latest.time)}.` : what;
}

function showDetails() {
  const model = chosenModel();
  const served = servedModel();
  byId("details").hidden = !model;
  byId("served").hidden = !served;
  showTrialOf(served);
  showTaskOf(served, latest.models);
  if (!model) return;
  setText(byId("chosen"), model.version ? `${model.name}, version ${model.version}` : model.name);
  setTextOrHide(byId("reason"), model.reason ?? (model.state === "LOADING" ? "It is being loaded." : null));
  byId("reason").className = model.failed ? "failed" : "";
  setTextOrHide(byId("last-error"), lastErrorOf(model));
  if (!served) return;
  showPlot(served, Boolean(outage));
  if (!outage) showPlan(served);
}

function show() {
  document.title = outage ? "inferd: not answering" : "inferd";
  document.body.classList.toggle("stale", Boolean(outage));
  setText(byId("summary"), summaryText());
  setTextOrHide(byId("alarm"), alarmText());
  // A link cannot send the token, so the page then fetches the metrics itself.
  byId("metrics-link").href = token || wantsToken ? "#metrics" : "metrics";
  byId("login").hidden = !wantsToken;
  byId("metrics").hidden = !latest || !showsMetrics();
  byId("main").hidden = !latest || showsMetrics();
  if (byId("main").hidden) return;
  byId("empty").hidden = latest.models.length > 0;
  setText(byId("directory"), latest.model_directory);
  showTable(latest.models, chosenKey, Boolean(outage), choose);
  showDetails();
}

function choose(key) {
  if (key !== chosenKey) clearTrial();
  chosenKey = key;
  show();
  byId("details").scrollIntoView({ block: "nearest" });
}

// Asking for a plan brings a version on demand into memory, so the page does not choose such a one by itself.
function takeStatus(status) {
  latest = { ...status, time: Date.now() };
  outage = null;
  wantsToken = false;
  recordHistories(latest.models, latest.time);
  const first = latest.models.find((model) => model.in_memory) ?? latest.models.find((model) => model.failed);
  if (!chosenModel() && first) chosenKey = keyOf(first);
}

async function showMetrics() {
  byId("metrics").textContent = await askForText("metrics").catch((error) => error.message);
}

async function poll() {
  const sent = Date.now();
  const noteOutage = (error) => (outage = { since: outage?.since ?? sent, error });
  const patience = setTimeout(() => {
    noteOutage();
    show();
  }, PATIENCE_MS);
  try {
    const status = await ask("v1/status", { signal: AbortSignal.timeout(GIVE_UP_MS) });
    if ((!latest || outage) && showsMetrics()) showMetrics();
    takeStatus(status);
  } catch (error) {
    if (error.status === 401) [wantsToken, latest, outage] = [true, null, null];
    else noteOutage(error);
  }
  clearTimeout(patience);
  show();
}

function pollIfIdle() {
  polling ??= poll().finally(() => (polling = null));
}

byId("login").onsubmit = async (event) => {
  event.preventDefault();
  await polling;
  keepToken(byId("token").value);
  pollIfIdle();
};
byId("metrics-link").onclick = () => {
  if (showsMetrics()) showMetrics();
};
window.onhashchange = () => {
  if (showsMetrics()) showMetrics();
  show();
};
window.onresize = show;
takeFiles((file) => (servedModel()?.task ? transcribe(file) : tryPhoto(servedModel(), file)));
pollIfIdle();
setInterval(() => document.hidden || pollIfIdle(), POLL_MS);
