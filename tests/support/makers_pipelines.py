"""The makers' own pipelines for text and speech. `makers_answers` runs one in the environment that has its packages."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

_BUILD = Path(__file__).parents[2] / "build"
_ENVIRONMENTS = {"genai_chats": "peers", "piper_ids": "piper"}
RATE = 16000
WINDOW = 30 * RATE


def makers_answers(pipeline, *arguments):
    """The arguments and the result travel as JSON."""
    python = _BUILD / _ENVIRONMENTS.get(pipeline.__name__, "optimum") / "bin" / "python"
    with TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        subprocess.run(
            [python, "-I", __file__, pipeline.__name__, result],
            input=json.dumps(arguments, default=str).encode(),
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            cwd=scratch,
            check=True,
        )
        return json.loads(result.read_text())


def sentence_vectors(repository, texts, limits):
    """Gives the vectors for each limit of tokens. A limit of None is the model's own."""
    from sentence_transformers import SentenceTransformer

    def vectors(limit):
        model = SentenceTransformer(repository)
        model.max_seq_length = limit or model.max_seq_length
        return model.encode(texts).tolist()

    return [vectors(limit) for limit in limits]


def cross_encoder_scores(repository, query, documents):
    """This model's config turns off the sigmoid, which a relevance score has."""
    import torch
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for document in documents]
    return CrossEncoder(repository).predict(pairs, activation_fn=torch.nn.Sigmoid()).tolist()


def whisper_transcripts(repository, cases):
    """A case has a file of samples, a language or None, and whether to write timestamps."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(repository)
    model = WhisperForConditionalGeneration.from_pretrained(repository)
    end = model.generation_config.eos_token_id
    languages = {token: name.strip("<|>") for name, token in model.generation_config.lang_to_id.items()}

    def segments_of(samples, **options):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > WINDOW else {}
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        result = model.generate(**inputs, **options, task="transcribe", return_segments=True, do_sample=False)
        return [
            {
                "start": float(each["start"]),
                "end": float(each["end"]),
                "tokens": [token for token in each["tokens"].tolist() if token < end],
            }
            for each in result["segments"][0]
        ]

    def transcript(file, language, is_timed):
        samples = np.load(file)
        segments = segments_of(samples, language=language, return_timestamps=is_timed)
        tokens = [token for each in segments for token in each["tokens"]]
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        return {
            "language": language or languages[model.detect_language(features).item()],
            "segments": segments,
            "tokens": tokens,
            "text": processor.decode(tokens, clean_up_tokenization_spaces=False).strip(),
        }

    return [transcript(*case) for case in cases]


def moonshine_transcripts(folder, files):
    """Optimum runs the folder's own graphs on ONNX Runtime, under transformers' `generate`."""
    import torch
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_merged=True)
    assert not any("quantized" in part.path.name for part in (model.encoder, model.decoder))

    def transcript(file):
        samples = torch.from_numpy(np.load(file))[None]
        _, *tokens, end = model.generate(samples, max_new_tokens=200, do_sample=False)[0].tolist()
        assert end == model.config.eos_token_id
        return {"tokens": tokens, "text": tokenizer.decode(tokens).strip()}

    return [transcript(file) for file in files]


def transformers_chats(repository, chats, most):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    model = AutoModelForCausalLM.from_pretrained(repository, dtype="float32")

    def answer(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        mask = prompt.new_ones(prompt.shape)
        tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=most, do_sample=False)[0, prompt.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True), prompt.shape[1], len(tokens)

    return [converse(turns, answer) for turns in chats]


def genai_chats(folder, chats, most):
    import onnxruntime_genai as genai

    model = genai.Model(folder)
    tokenizer = genai.Tokenizer(model)

    def answer(messages):
        prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True))
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(do_sample=False, max_length=len(prompt) + most)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        count = 0
        while not generator.is_done():
            generator.generate_next_token()
            count += 1
        return tokenizer.decode(generator.get_sequence(0)[len(prompt) :]), len(prompt), count

    return [converse(turns, answer) for turns in chats]


def converse(turns, answer):
    """Gives each answer's text, the number of its prompt's tokens, and the number of its own."""
    messages = []
    answers = []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        answers.append(list(answer(messages)))
        messages.append({"role": "assistant", "content": answers[-1][0]})
    return answers


def piper_ids(graph, texts):
    """Gives the ids of each text's sentences, one after the other."""
    from piper import PiperVoice

    voice = PiperVoice.load(graph)
    return [[each for sentence in voice.phonemize(text) for each in voice.phonemes_to_ids(sentence)] for text in texts]


if __name__ == "__main__":
    _, name, target = sys.argv
    Path(target).write_text(json.dumps(globals()[name](*json.load(sys.stdin))))
