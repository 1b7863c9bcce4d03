"""Checksum files, as tools write them."""

import hashlib

import pytest

from inferd.files import ModelFiles
from inferd.graph.errors import ModelError

RIGHT, WRONG = (hashlib.sha256(content).hexdigest() for content in (b"content", b"other"))


def read(folder, name, text, encoding="utf-8"):
    (folder / "my model.onnx").write_bytes(b"content")
    (folder / name).write_bytes(text.encode(encoding))
    return ModelFiles(folder / "my model.onnx").model()


@pytest.mark.parametrize("name", ["my model.onnx.sha256", "my model.sha256"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "form",
    [
        "{0}",
        "{0}  my model.onnx\n",
        "{0} *build/as it was called.onnx\r\n",
        "SHA256 (my model.onnx) = {0}\n",
        "SHA2-256(./my model.onnx)= {0}\n",
        "SHA256 hash of my model.onnx:\r\n{0}\r\nCertUtil: -hashfile command completed successfully.\r\n",
        f"{'0' * 64}  not_my model.onnx\n{'1' * 64}  old my model.onnx\n\n{{0}}  my model.onnx\n",
    ],
)
def test_a_checksum_is_enforced(tmp_path, name, encoding, form):
    assert read(tmp_path, name, form.format(RIGHT.upper()), encoding) == b"content"
    with pytest.raises(ModelError, match=f"has the SHA-256 {RIGHT}, and {name} asks for {WRONG}"):
        read(tmp_path, name, form.format(WRONG), encoding)


@pytest.mark.parametrize("text", ["", RIGHT[:-1], RIGHT * 2, f"{RIGHT}  a\n{WRONG}  b\n"])
def test_a_file_with_no_checksum_for_the_model_is_not_passed_over(tmp_path, text):
    with pytest.raises(ModelError, match="holds no SHA-256 for my model"):
        read(tmp_path, "my model.onnx.sha256", text)
