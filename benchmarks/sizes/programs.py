"""Exports a `.pte`: `programs.py stft TARGET`, or `programs.py llama TARGET CHECKPOINT`."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from safetensors.torch import load_file

#: This maps the names of the weights in `transformers` to those in ExecuTorch's Llama.
_RENAMED = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
_CONTEXT = 1024


class _Spectrogram(torch.nn.Module):  # type: ignore[misc]
    """A short-time Fourier transform with Whisper's window and hop."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, sound: Any) -> Any:
        return torch.view_as_real(torch.stft(sound, 400, 160, window=self.window, return_complex=True))


def export_stft(target: Path) -> None:
    """It takes from a second to half a minute of sound at 16 kHz."""
    samples = torch.export.Dim.DYNAMIC(min=16_000, max=480_000)
    program = torch.export.export(_Spectrogram(), (torch.randn(1, 32_000),), dynamic_shapes=({1: samples},))
    config = EdgeCompileConfig(_check_ir_validity=False)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], compile_config=config)
    target.write_bytes(lowered.to_executorch().buffer)


def export_llama(target: Path, checkpoint: Path) -> None:
    """Follows ExecuTorch's recipe for processors: a KV cache, its attention operator, and 8da4w layers in XNNPACK."""
    config = json.loads((checkpoint / "config.json").read_text())
    shape = {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
        "vocab_size": config["vocab_size"],
    }
    params = target.with_name("params.json")
    params.write_text(json.dumps(shape))
    head_size = shape["dim"] // shape["n_heads"]
    weights = target.with_name("weights.pth")
    torch.save(_llama_weights(checkpoint, head_size), weights)
    options = {
        "base.model_class": "smollm2",
        "base.params": params,
        "base.checkpoint": weights,
        "model.use_kv_cache": True,
        "model.use_sdpa_with_kv_cache": True,
        "quantization.qmode": "8da4w",
        "quantization.group_size": 32,
        "backend.xnnpack.enabled": True,
        "backend.xnnpack.extended_ops": True,
        "export.max_seq_length": _CONTEXT,
        "export.max_context_length": _CONTEXT,
        "export.output_name": target,
    }
    exporter = [sys.executable, "-m", "executorch.extension.llm.export.export_llm"]
    subprocess.run([*exporter, *(f"++{key}={value}" for key, value in options.items())], check=True, cwd=target.parent)


def _llama_weights(checkpoint: Path, head_size: int) -> dict[str, Any]:
    weights = {}
    for name, stored in load_file(checkpoint / "model.safetensors").items():
        renamed = name
        weight = stored.float()
        for theirs, ours in _RENAMED.items():
            renamed = renamed.replace(theirs, ours)
        if renamed.endswith(("wq.weight", "wk.weight")):  # Llama rotates neighbours, and `transformers` halves.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)
        weights[renamed] = weight
    return weights | {"output.weight": weights["tok_embeddings.weight"].clone()}


if __name__ == "__main__":
    exporters: dict[str, Callable[..., None]] = {"stft": export_stft, "llama": export_llama}
    exporters[sys.argv[1]](*map(Path, sys.argv[2:]))
