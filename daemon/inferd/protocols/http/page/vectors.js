// Tries a model that gives embeddings, or one that ranks documents.
"use strict";

// More texts have too many pairs to read.
const MOST_TEXTS = 8;

const linesOf = (id) => byId(id).value.split("\n").filter((line) => line.trim());
const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

function showSimilarities(texts, vectors) {
  const pairs = texts.flatMap((_, second) => texts.slice(0, second).map((_, first) => [first, second]));
  const scored = pairs.map(([a, b]) => [cosine(vectors[a], vectors[b]), texts[a], texts[b]]);
  for (const [score, ...pair] of scored.sort(([a], [b]) => b - a)) addRow(score.toFixed(3), ...pair);
  const size = `${counted(vectors.length, "vector")} of ${counted(vectors[0].length, "dimension")}`;
  return pairs.length ? `${size}, with each pair's cosine similarity,` : size;
}

function showRanking(documents, results) {
  for (const { index, relevance_score: score } of results) {
    addRow(score > 0 && score < 0.001 ? score.toExponential(1) : score.toFixed(3), documents[index]);
  }
  return `${counted(results.length, "document")} ranked`;
}

onSubmit("embeddings", () => {
  const input = linesOf("texts");
  async function request(model, signal) {
    if (!input.length || input.length > MOST_TEXTS) throw new Error(`Type 1 to ${MOST_TEXTS} lines. There are ${input.length}.`);
    return (await postJson("v1/embeddings", { model, input }, signal)).json();
  }
  runTask(request, ({ data }) => showSimilarities(input, data.map((each) => each.embedding)));
});

onSubmit("rerank", () => {
  const body = { query: byId("query").value, documents: linesOf("documents") };
  const request = async (model, signal) => (await postJson("v1/rerank", { model, ...body }, signal)).json();
  runTask(request, ({ results }) => showRanking(body.documents, results));
});
