"""What a folder's documents say in ways that are easy to misread."""

import pytest

from support.folders import copy_folders, edit_json
from support.models import load


@pytest.mark.parametrize(("stated", "code"), [("German", "de"), ("<|de|>", "de"), ("klingon", None), (None, None)])
def test_a_whisper_that_was_tuned_for_one_language(tmp_path, stated, code):
    copy_folders(tmp_path, "whisper")
    edit_json(tmp_path / "whisper/generation_config.json", language=stated)
    assert load(tmp_path / "whisper/encoder_model.onnx").description.task.default_language == code


def test_roberta_has_two_positions_that_no_token_takes(tmp_path):
    copy_folders(tmp_path, "embedder_export")
    edit_json(tmp_path / "embedder_export/config.json", model_type="xlm-roberta", max_position_embeddings=18)
    assert load(tmp_path / "embedder_export/model.onnx").description.task.max_tokens == 16
