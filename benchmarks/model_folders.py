"""Public models for text and speech, each in the folder that its download or its exporter leaves.

A folder is made on first use. The exporters are in build/optimum and build/peers.
"""

from pathlib import Path

from sizes.models import MINILM, PIPER, VOICE, WHISPER, build_int4, export_onnx, made

SENTENCE_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MOONSHINE = "onnx-community/moonshine-tiny-ONNX"
SMOLLM2_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"

#: These repositories have many more variants of each graph, which nothing here uses.
_TWO_VARIANTS = ("*.json", "*.md", "*.txt", "onnx/*model.onnx", "onnx/*_merged.onnx", "onnx/*_quantized.onnx")


def minilm_download() -> Path:
    """The folder does not say how to pool, so it needs `text.pooling = "mean"`."""
    return _downloaded("minilm_download", MINILM, *_TWO_VARIANTS)


def minilm_export() -> Path:
    return _exported("minilm_export", SENTENCE_MINILM)


def reranker() -> Path:
    return _exported("reranker", RERANKER, "--task", "text-classification", "--library-name", "transformers")


def whisper() -> Path:
    return _exported("whisper", WHISPER)


def moonshine() -> Path:
    return _downloaded("moonshine", MOONSHINE, *_TWO_VARIANTS)


def piper() -> Path:
    """The voice lies at `VOICE` within the folder."""
    return _downloaded("piper", PIPER, VOICE, f"{VOICE}.json")


def smollm2() -> Path:
    return _exported("smollm2", SMOLLM2_INSTRUCT, "--task", "text-generation-with-past")


def smollm2_int4() -> Path:
    return made("folders/smollm2_int4", lambda target: build_int4(SMOLLM2_INSTRUCT, target))


def _downloaded(name: str, repository: str, *patterns: str) -> Path:
    def download(target: Path) -> None:
        from huggingface_hub import snapshot_download

        snapshot_download(repository, local_dir=target, allow_patterns=list(patterns))

    return made(f"folders/{name}", download)


def _exported(name: str, repository: str, *flags: str) -> Path:
    return made(f"folders/{name}", lambda target: export_onnx(repository, target, *flags))
