// Tries a model that hears, or one that speaks.
"use strict";

function clockTime(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

function showTranscript({ segments, language, duration }) {
  for (const { start, end, text } of segments) addRow(`${clockTime(start)}–${clockTime(end)}`, text.trim());
  const sound = `${duration.toFixed(1)} s of sound`;
  if (!segments.length) return `No speech found in ${sound},`;
  return `Language: ${language}. ${counted(segments.length, "segment")} from ${sound}`;
}

function transcribe(file) {
  if (!file || offered?.task !== "transcription") return;
  runTask((model, signal) => {
    const body = new FormData();
    for (const [name, value] of Object.entries({ model, response_format: "verbose_json", file })) body.set(name, value);
    return ask("v1/audio/transcriptions", { method: "POST", body, signal });
  }, showTranscript);
}

// A player cannot send the token, so it gets the sound that the page has fetched.
function showPlayer(sound) {
  add(byId("player"), "audio", { controls: "", autoplay: "", "aria-label": "The spoken text", src: URL.createObjectURL(sound) });
  return "Spoken";
}

onSubmit("speech", () => {
  const input = byId("script").value;
  runTask(async (model, signal) => (await postJson("v1/audio/speech", { model, input }, signal)).blob().catch(brokenOff), showPlayer);
});
