// Whatever comes from the daemon is only ever put into the page as text.
"use strict";

const POLL_MS = 1000;
const PLOT_SECONDS = 120;
const MOST_STEPS = 40;
const byId = (id) => document.getElementById(id);
const keyOf = (model) => `${model.name}/${model.version}`;
const pathOf = (model) => `models/${encodeURIComponent(model.name)}/versions/${model.version}`;
const milliseconds = (seconds) => (seconds === null ? "" : (seconds * 1e3).toFixed(seconds < 0.01 ? 2 : 1));
const mebibytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString(undefined, { maximumFractionDigits: bytes < 2 ** 23 ? 1 : 0 })} MiB`;

let models = [];
let chosenKey = null;
let shownPlan = null;
let trials = 0;
const rows = new Map();
const histories = new Map();

async function ask(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.error), { status: reply.status });
  return body;
}

function drawn(parent, tag, attributes, text = "") {
  const shape = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return parent.appendChild(shape);
}

// Rows are kept and changed, so that a focus or a selection outlives each update.
function rowOf(key) {
  if (!rows.has(key)) {
    const row = document.createElement("tr");
    for (const heading of document.querySelectorAll("th")) row.insertCell().className = heading.className;
    row.cells[0].append(document.createElement("button"));
    row.lastChild.className = "note";
    row.onclick = () => choose(key);
    rows.set(key, row);
  }
  return rows.get(key);
}

function showModels() {
  const wanted = models.map((model) => {
    const row = rowOf(keyOf(model));
    const error = model.last_error && `${new Date(model.last_error.time * 1e3).toLocaleString()}: ${model.last_error.text}`;
    const memory = model.in_memory ? mebibytes(model.memory_bytes) : "on demand";
    const figures = [memory, model.requests.toLocaleString(), model.failures.toLocaleString(), model.requests_per_second.toFixed(1)];
    const texts = [
      ...[model.name, model.version, model.state, model.drivers.join(", ")],
      ...(model.state === "READY" ? figures : ["", "", "", ""]),
      ...[milliseconds(model.p50_seconds), milliseconds(model.p99_seconds), model.reason ?? error],
    ];
    texts.forEach((text, column) => {
      const holder = column ? row.cells[column] : row.cells[0].firstChild;
      if (holder.textContent !== (text ?? "")) holder.textContent = text;
    });
    row.cells[2].className = model.state;
    row.className = keyOf(model) === chosenKey ? "chosen" : "";
    return row;
  });
  const body = byId("models");
  if (wanted.length !== body.rows.length || wanted.some((row, at) => row !== body.rows[at])) body.replaceChildren(...wanted);
}

function remember(now) {
  const keys = new Set(models.map(keyOf));
  for (const kept of [rows, histories]) for (const key of kept.keys()) if (!keys.has(key)) kept.delete(key);
  for (const model of models) {
    const points = (histories.get(keyOf(model)) ?? []).filter((point) => point.time > now - PLOT_SECONDS);
    if (model.requests_per_second) points.push({ time: now, p50: model.p50_seconds, p99: model.p99_seconds });
    histories.set(keyOf(model), points);
  }
}

function showPlot(points) {
  const [plot, now, left, right, top, bottom] = [byId("plot"), Date.now() / 1e3, 56, 556, 10, 148];
  const highest = Math.max(1e-3, ...points.map((point) => point.p99));
  const power = 10 ** Math.floor(Math.log10(highest));
  const limit = [1, 2, 4, 6, 10].map((step) => step * power).find((each) => each >= highest);
  plot.replaceChildren();
  for (const share of [0, 0.5, 1]) {
    const y = bottom - share * (bottom - top);
    drawn(plot, "line", { x1: left, x2: right, y1: y, y2: y });
    drawn(plot, "text", { x: left - 6, y: y + 4, "text-anchor": "end", class: "faint" }, `${+(share * limit * 1e3).toPrecision(2)} ms`);
  }
  drawn(plot, "text", { x: left, y: 166, class: "faint" }, "2 minutes ago");
  drawn(plot, "text", { x: right, y: 166, "text-anchor": "end", class: "faint" }, "now");
  if (!points.length) drawn(plot, "text", { x: 306, y: 50, "text-anchor": "middle", class: "faint" }, "no recent requests");
  for (const rank of ["p99", "p50"]) {
    const place = (point) => `${right - ((now - point.time) / PLOT_SECONDS) * (right - left)},${bottom - (point[rank] / limit) * (bottom - top)}`;
    drawn(plot, "polyline", { class: rank, points: [...points.slice(0, 1), ...points].map(place).join(" ") });
  }
}

function showPlan(steps) {
  const [plan, pitch, shown] = [byId("plan"), 46, steps.slice(0, MOST_STEPS)];
  const total = steps.reduce((sum, step) => sum + step.macs, 0);
  plan.replaceChildren();
  plan.setAttribute("viewBox", `0 0 560 ${shown.length * pitch + 20}`);
  shown.forEach((step, at) => {
    const [x, y] = [22 + 14 * (step.within?.length ?? 0), at * pitch];
    const group = drawn(plan, "g", {});
    const operations = step.placements.map((each) => `${each.count} ${each.operation}`).join(", ");
    const share = total ? step.macs / total : 0;
    drawn(group, "title", {}, `${operations}\n${step.reason}`);
    if (at) drawn(group, "line", { x1: 8, x2: 8, y1: y + 16 - pitch, y2: y + 4 });
    drawn(group, "circle", { cx: 8, cy: y + 10, r: 6, class: `driver-${step.driver}` });
    drawn(group, "text", { x, y: y + 14, "font-weight": 600 }, [step.driver, ...(step.within ?? [])].join(" · "));
    drawn(group, "rect", { x: 170, y: y + 4, height: 12, rx: 2, width: Math.max(2, 240 * share), class: `driver-${step.driver}` });
    drawn(group, "text", { x: 556, y: y + 14, "text-anchor": "end" }, `${(step.macs / 1e6).toFixed(1)} M multiply-adds`);
    drawn(group, "text", { x, y: y + 32, class: "faint" }, operations.length > 84 ? `${operations.slice(0, 83)}…` : operations);
  });
  if (steps.length > shown.length) drawn(plan, "text", { x: 22, y: shown.length * pitch + 12 }, `and ${steps.length - shown.length} more steps`);
}

function chosenModel() {
  return models.find((model) => keyOf(model) === chosenKey && model.state === "READY");
}

async function showDetails() {
  const model = chosenModel();
  byId("details").hidden = !model;
  if (!model) return;
  byId("chosen").textContent = `${model.name}, version ${model.version}`;
  byId("trial").hidden = !model.takes_pictures;
  showPlot(histories.get(chosenKey));
  const wanted = `${chosenKey} ${model.drivers}`;
  if (shownPlan === wanted) return;
  shownPlan = wanted;
  const plan = await ask(`v2/${pathOf(model)}/plan`).catch(() => null);
  if (shownPlan === wanted) showPlan(plan?.steps ?? []);
  if (!plan) shownPlan = null;
}

function choose(key) {
  if (key !== chosenKey) clearTrial("");
  chosenKey = key;
  showModels();
  showDetails();
}

function clearTrial(text) {
  Object.assign(byId("outcome"), { textContent: text, className: "" });
  byId("picture").hidden = true;
  byId("found").replaceChildren();
  return ++trials;
}

function showPicture(bitmap, reply) {
  const [canvas, scale] = [byId("picture"), Math.min(1168 / reply.width, 1168 / reply.height)];
  Object.assign(canvas, { width: reply.width * scale, height: reply.height * scale, hidden: false });
  const pen = canvas.getContext("2d");
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  Object.assign(pen, { font: "28px system-ui, sans-serif", lineWidth: 5, textBaseline: "top" });
  for (const box of reply.predictions.filter((each) => "x_min" in each).reverse()) {
    const [x, y, text] = [box.x_min * scale, box.y_min * scale, String(box.label ?? box.index)];
    pen.strokeStyle = pen.fillStyle = `hsl(${(box.index * 137) % 360} 90% 65%)`;
    pen.strokeRect(x, y, box.x_max * scale - x, box.y_max * scale - y);
    pen.fillRect(x, y, pen.measureText(text).width + 12, 36);
    pen.fillStyle = "black";
    pen.fillText(text, x + 6, y + 5);
  }
}

async function tryPhoto(file) {
  const model = chosenModel();
  if (!file || !model) return;
  const [trial, started] = [clearTrial("Running…"), performance.now()];
  try {
    const reply = await ask(`v1/${pathOf(model)}/predict`, { method: "POST", body: file });
    const took = Math.round(performance.now() - started);
    const bitmap = await createImageBitmap(file);
    if (trial !== trials) return;
    byId("outcome").textContent = `${reply.predictions.length || "Nothing"} found in ${took} ms`;
    showPicture(bitmap, reply);
    for (const each of reply.predictions) drawn(byId("found"), "li", {}, `${each.label ?? `class ${each.index}`}: ${each.confidence.toFixed(2)}`);
  } catch (error) {
    if (trial === trials) Object.assign(byId("outcome"), { textContent: error.message, className: "failed" });
  }
}

async function update() {
  try {
    const status = await ask("v1/status");
    models = status.models;
    const served = models.filter((model) => model.state === "READY");
    const memory = `${mebibytes(status.memory_reserved_bytes)} of ${mebibytes(status.memory_limit_bytes)} reserved`;
    const text = `${status.version} · ${status.ready ? "ready" : "not ready"} · ${served.length} of ${models.length} versions served · ${memory}`;
    Object.assign(byId("summary"), { textContent: text, className: "" });
    [byId("login").hidden, byId("main").hidden] = [true, false];
    remember(Date.now() / 1e3);
    choose(histories.has(chosenKey) || !served.length ? chosenKey : keyOf(served[0]));
  } catch (error) {
    const wantsToken = error.status === 401;
    const text = wantsToken ? (sessionStorage.getItem("token") ? "that token is wrong" : "") : `no answer: ${error.message}`;
    Object.assign(byId("summary"), { textContent: text, className: "failed" });
    if (wantsToken) [byId("login").hidden, byId("main").hidden] = [false, true];
  }
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  update();
};
byId("file").onchange = (event) => {
  tryPhoto(event.target.files[0]);
  event.target.value = "";
};
document.ondragover = (event) => {
  event.preventDefault();
  byId("drop").className = "over";
};
document.ondragleave = () => (byId("drop").className = "");
document.ondrop = (event) => {
  event.preventDefault();
  byId("drop").className = "";
  tryPhoto(event.dataTransfer.files[0]);
};

(async function keepUpdating() {
  if (!document.hidden) await update();
  setTimeout(keepUpdating, POLL_MS);
})();
