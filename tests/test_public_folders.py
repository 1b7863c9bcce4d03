"""Public folders for text and speech, through the daemon and OpenAI's client, against their makers' pipelines.

`make test-models` runs these. With `ARGS=-rP`, it shows what was measured.
"""

import io
import json
import re
import shutil
import subprocess
from contextlib import contextmanager
from difflib import SequenceMatcher
from functools import partial

import numpy as np
import onnx
import pytest
import soundfile
import soxr

import model_folders
from sizes.models import VOICE, WHISPER
from support import makers_pipelines as makers
from support.daemon import serving
from support.folders import FOLDERS, client_of, edit_json, encoded
from support.makers_pipelines import RATE, WINDOW, converse, makers_answers
from support.tones import phoneme_ids
from support.wyoming_client import ON_A_FREE_PORT, connected, port_of, recording

pytestmark = [pytest.mark.on_demand, pytest.mark.timeout(1800)]

TOLERANCE = 1e-4
STORY = (
    "The ferry left the harbour just after sunrise. Most of the passengers were still asleep in their cabins. "
    "A young cook carried fresh bread to the dining room. Outside, the wind was getting stronger every minute. "
    "The captain looked at the map and changed the course. By noon they could see the mountains of the island. "
    "Children ran along the deck and waved at the fishing boats. Nobody had noticed the small dog under the stairs. "
    "It belonged to an old teacher who lived near the church. When the ship arrived, she was waiting in the rain. "
    "They walked home together along the narrow street. That evening the whole village heard the story."
)
SHORT_TEXTS = [
    "A man is playing a guitar.",
    "A cat is chasing a mouse.",
    "  Spaces,\ttabs and\nlines stay out of the way.  ",
    "Crème brûlée in Köln costs 7,50 € \N{SHORTCAKE}, 東京では千円です。",
    "The marker [SEP] is spelled in this text.",
    "x",
    STORY,
]
#: The first has between 256 and 512 tokens, and the second has more.
LONG_TEXTS = [f"{STORY} " * 3, f"{STORY} " * 6]


@contextmanager
def served(scratch, *settings, **folders):
    """Gives a client. A keyword is the name of a model."""
    (models := scratch / "models").mkdir()
    for name, folder in folders.items():
        (models / name).symlink_to(folder.resolve())
    with serving(models, scratch, *settings, wait=False) as daemon, client_of(daemon) as client:
        for name in folders:
            daemon.entry(name, "READY")
        yield client


def assert_within_tolerance(ours, theirs):
    print(f"The largest difference is {np.abs(np.subtract(ours, theirs)).max():.2g}.")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)


@pytest.fixture(scope="module")
def sentence_vectors():
    limits = [None, 512]
    texts = SHORT_TEXTS + LONG_TEXTS
    found = makers_answers(makers.sentence_vectors, model_folders.SENTENCE_MINILM, texts, limits)
    return dict(zip(limits, np.array(found), strict=True))


@pytest.mark.parametrize(
    ("folder", "settings"),
    [(model_folders.minilm_download, ['models.minilm.text.pooling="mean"']), (model_folders.minilm_export, [])],
    ids=["download", "export"],
)
@pytest.mark.parametrize("limit", [None, 512], ids=["the makers' limit", "the folder's limit"])
def test_minilm_gives_the_vectors_of_sentence_transformers(folder, settings, limit, sentence_vectors, tmp_path):
    """sentence-transformers cuts at 256 tokens. Neither folder has the file that says so, and both state 512."""

    def vectors(texts, **options):
        return [each.embedding for each in client.embeddings.create(model="minilm", input=texts, **options).data]

    limits = [] if limit else ["models.minilm.text.max_tokens=256"]
    with served(tmp_path, *settings, *limits, minilm=folder()) as client:
        alone = [vectors(text)[0] for text in SHORT_TEXTS]
        together = vectors(SHORT_TEXTS + LONG_TEXTS, extra_body={"truncate": True})
    assert_within_tolerance(alone, sentence_vectors[limit][: len(alone)])
    assert_within_tolerance(together, sentence_vectors[limit])


def test_the_reranker_gives_the_scores_of_cross_encoder(tmp_path):
    query = "When did the ferry leave?"
    documents = [*STORY.split(". ")[:4], "The boat sails at six.", "Ferries leave often.", *SHORT_TEXTS, *LONG_TEXTS]
    theirs = np.array(makers_answers(makers.cross_encoder_scores, model_folders.RERANKER, query, documents))
    with served(tmp_path, reranker=model_folders.reranker()) as client:
        request = {"model": "reranker", "query": query, "documents": documents, "truncate": True}
        results = client.post("/rerank", body=request, cast_to=object)["results"]
    order = [each["index"] for each in results]
    ours = [each["relevance_score"] for each in results]
    assert order == np.argsort(-theirs).tolist()
    assert_within_tolerance(ours, theirs[order])
    # Most scores are far below the tolerance, so their logarithms are compared too.
    assert_within_tolerance(np.log(ours), np.log(theirs[order]))


CHATS = [
    ["What is the capital of France?"],
    ["Write a Python function that adds two numbers."],
    ["Übersetze ins Englische: Schöne Grüße aus Köln! \N{EARTH GLOBE EUROPE-AFRICA}"],
    [f"Summarise this story.\n\n{STORY}"],
    ["My name is Ada and I keep bees. Say hello.", "What is my name, and what do I keep?"],
    ["Name three fruits.", "Which of them is the largest?"],
]
MAX_TOKENS = 48


def with_float_inputs(folder, target):
    """Copies a 4-bit export, whose products then no longer round their inputs to 8 bits.

    One flipped rounding grows through the layers. With it, onnxruntime-genai's own answers depend on whether it reads a
    prompt at once or token by token.
    """
    graph = shutil.copytree(folder, target) / "model.onnx"
    model = onnx.load(graph, load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 0
    graph.write_bytes(model.SerializeToString())
    return target


@pytest.mark.parametrize("kind", ["float32", "int4 with float inputs"])
def test_smollm2_gives_its_makers_greedy_answers(kind, tmp_path):
    def answer(messages):
        reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=MAX_TOKENS)
        if len(messages) > 1:
            assert reply.usage.prompt_tokens_details.cached_tokens >= totals[-1] - 1
        totals.append(reply.usage.total_tokens)
        return reply.choices[0].message.content, reply.usage.prompt_tokens, reply.usage.completion_tokens

    if kind.startswith("int4"):
        folder = with_float_inputs(model_folders.smollm2_int4(), tmp_path / "copy")
        theirs = makers_answers(makers.genai_chats, folder, CHATS, MAX_TOKENS)
    else:
        folder = model_folders.smollm2()
        theirs = makers_answers(makers.transformers_chats, model_folders.SMOLLM2_INSTRUCT, CHATS, MAX_TOKENS)
    totals = []
    with served(tmp_path, chat=folder) as client:
        ours = [converse(turns, answer) for turns in CHATS]
    print(f"The makers' answers have {sum(count for chat in theirs for *_, count in chat)} tokens.")
    assert ours == theirs


SAID = {
    "command": "Please turn on the lights in the kitchen.",
    "sentences": "The weather is cold today. Would you like a cup of tea? I will bring it to the garden.",
    "long": STORY,
}
GERMAN = "Guten Morgen. Ich habe heute keine Zeit, aber wir sehen uns am Montag."
#: Each has a recording, the language that is given, and whether timestamps are asked for.
WHISPER_CASES = [
    *(
        (name, language, is_timed)
        for name, spoken in (("command", "en"), ("sentences", "en"), ("german", "de"))
        for language in (None, spoken)
        for is_timed in (False, True)
    ),
    ("long", None, True),
    ("long", "en", True),
]


@pytest.fixture(scope="module")
def speech_client(tmp_path_factory):
    """Piper draws new noise each time. Its copy `steady` has none, and so always says a text alike."""
    scratch = tmp_path_factory.mktemp("speech")
    folders = {name: getattr(model_folders, name)() for name in ("whisper", "moonshine", "piper")}
    steady = shutil.copytree(folders["piper"], scratch / "steady")
    edit_json(steady / f"{VOICE}.json", inference={"noise_scale": 0, "length_scale": 1, "noise_w": 0})
    for name in ("whisper", "moonshine"):
        cramped = folders[f"cramped_{name}"] = shutil.copytree(folders[name], scratch / name)
        edit_json(cramped / "config.json", max_target_positions=40)
    with served(scratch, steady=steady, **folders) as client:
        yield client


def spoken(client, text, kind="wav", model="piper"):
    return client.audio.speech.create(model=model, voice="default", input=text, response_format=kind).content


def heard(client, model, samples, **options):
    file = "sound.wav", encoded(samples, RATE, subtype="FLOAT")
    return client.audio.transcriptions.create(model=model, file=file, **options)


@pytest.fixture(scope="module")
def recordings(speech_client, tmp_path_factory):
    """Gives files of samples at the models' rate, so that both sides hear the very same sound."""
    folder = tmp_path_factory.mktemp("recordings")
    sounds = {name: spoken(speech_client, text, model="steady") for name, text in SAID.items()}
    sounds["german"] = subprocess.check_output(["espeak-ng", "-v", "de", "-s", "140", "--stdout", GERMAN])
    for name, content in sounds.items():
        samples, rate = soundfile.read(io.BytesIO(content), dtype="float32")
        np.save(folder / name, soxr.resample(0.9 * samples, rate, RATE))
    assert len(np.load(folder / "long.npy")) > WINDOW
    return {name: folder / f"{name}.npy" for name in sounds}


@pytest.fixture(scope="module")
def whisper_transcripts(recordings):
    cases = [(recordings[name], *options) for name, *options in WHISPER_CASES]
    return dict(zip(WHISPER_CASES, makers_answers(makers.whisper_transcripts, WHISPER, cases), strict=True))


@pytest.mark.parametrize("case", WHISPER_CASES, ids=str)
def test_whisper_gives_the_tokens_of_transformers(case, speech_client, recordings, whisper_transcripts):
    name, language, is_timed = case
    theirs = whisper_transcripts[case]
    options = {"response_format": "verbose_json" if is_timed else "json"} | ({"language": language} if language else {})
    ours = heard(speech_client, "whisper", np.load(recordings[name]), **options)
    print(f"{len(theirs['tokens'])} tokens: {theirs['text']}")
    assert theirs["language"] == ("de" if name == "german" else "en")
    assert ours.text == theirs["text"]
    if is_timed:
        assert ours.language == theirs["language"]
        assert [each.tokens for each in ours.segments] == [each["tokens"] for each in theirs["segments"]]
        # The daemon ends no segment after the sound's end.
        times = np.minimum([(each["start"], each["end"]) for each in theirs["segments"]], ours.duration)
        np.testing.assert_allclose([(each.start, each.end) for each in ours.segments], times, rtol=0, atol=1e-3)


def test_moonshine_gives_the_tokens_of_optimum(speech_client, recordings):
    """Only `verbose_json` has tokens, and for that the daemon cuts a sound into parts of up to 8 seconds."""
    files = [recordings["command"], recordings["sentences"]]
    transcripts = makers_answers(makers.moonshine_transcripts, model_folders.moonshine(), files)
    for file, theirs in zip(files, transcripts, strict=True):
        print(f"{len(theirs['tokens'])} tokens: {theirs['text']}")
        hear = partial(heard, speech_client, "moonshine", np.load(file))
        assert hear().text == theirs["text"]
        assert [each.tokens for each in hear(response_format="verbose_json").segments] == [theirs["tokens"]]


def words_of(text):
    return re.findall(r"[a-z']+", text.lower())


@pytest.mark.parametrize("kind", ["wav", "mp3", "opus", "flac"])
@pytest.mark.parametrize("model", ["whisper", "moonshine"])
def test_what_piper_says_is_understood(model, kind, speech_client):
    """Each sound is another, and these tiny models mishear a few words of any."""
    file = f"sound.{kind}", spoken(speech_client, STORY, kind)
    text = speech_client.audio.transcriptions.create(model=model, file=file).text
    assert_understood(STORY, text)


def assert_understood(said, text):
    share = SequenceMatcher(None, words_of(said), words_of(text), autojunk=False).ratio()
    print(f"{share:.0%} of the words agree.")
    assert share > 0.8, text


def test_whisper_understands_piper_through_wyoming(tmp_path):
    for name in ("whisper", "piper"):
        (tmp_path / name).symlink_to(getattr(model_folders, name)().resolve())
    (scratch := tmp_path / ".scratch").mkdir()
    with serving(tmp_path, scratch, ON_A_FREE_PORT, wait=False) as daemon:
        for name in ("whisper", "piper"):
            daemon.entry(name, "READY")
        with connected(port_of(daemon)) as client:
            samples, rate = client.synthesize(STORY)
            assert_understood(STORY, client.transcribe(recording(samples.tobytes(), rate), language="en").text)


@pytest.mark.parametrize("form", ["json", "verbose_json"])
@pytest.mark.parametrize("model", ["cramped_whisper", "cramped_moonshine"])
def test_more_words_than_the_decoder_holds_are_not_lost(model, form, speech_client, recordings):
    assert_understood(STORY, heard(speech_client, model, np.load(recordings["long"]), response_format=form).text)


@pytest.mark.parametrize("decibels", [0, 5])
def test_speech_in_loud_hiss_is_not_taken_for_silence(decibels, speech_client, recordings):
    samples = np.load(recordings["command"])
    hiss = np.random.default_rng(0).normal(0, samples.std() / 10 ** (decibels / 20), len(samples))
    assert_understood(SAID["command"], heard(speech_client, "whisper", (samples + hiss) / 2, language="en").text)


def noise(kind, seconds):
    times = np.arange(seconds * RATE) / RATE
    hiss = np.random.default_rng(0).normal(size=len(times))
    hum = sum(np.sin(2 * np.pi * 50 * harmonic * times) / harmonic for harmonic in (1, 2, 3, 5))
    sounds = {"silence": 0 * times, "faint hiss": 0.002 * hiss, "loud hiss": 0.2 * hiss, "hum": 0.2 * hum}
    sounds["hiss that sets in"] = 0.05 * hiss * (times > seconds / 2)
    sounds["hum that sets in"] = 0.2 * hum * (times > seconds / 2)
    return sounds[kind].astype(np.float32)


@pytest.mark.parametrize("kind", ["silence", "faint hiss", "loud hiss", "hum", "hiss that sets in", "hum that sets in"])
@pytest.mark.parametrize("model", ["whisper", "moonshine"])
def test_a_sound_with_no_speech_gives_no_text(model, kind, speech_client):
    texts = {
        (seconds, form): heard(speech_client, model, noise(kind, seconds), response_format=form).text
        for seconds in (0.5, 5, 40)
        for form in ("json", "verbose_json")
    }
    assert not {case: text for case, text in texts.items() if text}


#: The makers' package drops this mark, and runs the two words beside it together.
ELLIPSIS = "Well... I don't know."
PHONEME_TEXTS = [
    "Hello, world.",
    "Is the door open? Yes! Please close it.",
    "First, wash the rice; then boil it: ten minutes will do.",
    "It costs $3.50, or about 12% more than in 2019.",
    "The train leaves at 10:45 from platform 9.",
    "Dr. Smith met Mrs. Jones on Baker St. last week.",
    "Bring fruit, e.g. apples or pears.",
    'She said, "Come in." Then she left.',
    ELLIPSIS,
    "It's a well-known fact (or so they say) that cats can't swim.",
    "The NASA and the BBC sent 1,250 letters.",
    "A naïve café owner served crème brûlée.",
    "No full stop ends this text",
    "One line\nruns into the next.",
    "A heading\n\nAnd a paragraph follows it.",
    "Wait \N{EM DASH} what was that?",
    "It is late \N{EN DASH} go home.",
    "Really?! That is amazing!!!",
    "Visit example.org or write to info@example.org.",
    "J. R. R. Tolkien wrote it.",
    "the light is on. the door is shut.",
    "Pi is 3.14159, roughly.",
    "The quick brown fox jumps over the lazy dog.",
]


@pytest.fixture(scope="module")
def phonemes(tmp_path_factory):
    """Gives ours and the makers' for each text.

    The real voice's language and table of ids go with the tiny voice's graph, whose sound can be read back.
    """
    scratch = tmp_path_factory.mktemp("phonemes")
    graph = model_folders.piper() / VOICE
    real = json.loads(graph.with_suffix(".onnx.json").read_text())
    folder = shutil.copytree(FOLDERS / "voice", scratch / "voice")
    edit_json(next(folder.glob("*.json")), espeak=real["espeak"], phoneme_id_map=real["phoneme_id_map"])
    with served(scratch, voice=folder) as client:
        sounds = [soundfile.read(io.BytesIO(spoken(client, text, model="voice"))) for text in PHONEME_TEXTS]
    symbols = {number: symbol for symbol, (number,) in real["phoneme_id_map"].items()}
    ours = [phoneme_ids(*sound) for sound in sounds]
    theirs = makers_answers(makers.piper_ids, graph, PHONEME_TEXTS)
    spelled = [["".join(map(symbols.get, ids)) for ids in pair] for pair in zip(ours, theirs, strict=True)]
    return dict(zip(PHONEME_TEXTS, spelled, strict=True))


@pytest.mark.parametrize("text", [text for text in PHONEME_TEXTS if text != ELLIPSIS])
def test_piper_gets_its_makers_sentences_and_punctuation(text, phonemes):
    """The phonemes between those may differ, since the makers' package has another version of espeak-ng."""
    ours, theirs = (re.sub(r"[^$^.,;:!?]", "", each) for each in phonemes[text])
    assert ours == theirs
    assert re.fullmatch(r"(\^_([^_^$]_)+\$)+", phonemes[text][0])


def test_an_ellipsis_ends_a_sentence(phonemes):
    assert re.sub(r"[^$^.]", "", phonemes[ELLIPSIS][0]) == "^.$^.$"


def test_piper_gets_its_makers_ids_for_plain_words(phonemes):
    different = {text: pair for text, pair in phonemes.items() if pair[0] != pair[1]}
    print(f"{len(phonemes) - len(different)} of {len(phonemes)} texts have the same ids. Ours come first:")
    for text, pair in different.items():
        print(repr(text), *(each.replace("_", "") for each in pair), sep="\n    ")
    assert not different.keys() & {"Hello, world.", "The quick brown fox jumps over the lazy dog."}
