"""Public models, by name: from the Hugging Face hub, or from the wheel that their makers publish."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from downloads import download


@dataclass(frozen=True)
class PublicModel:
    name: str
    #: A repository on the hub, or `package==version`.
    source: str
    file: str
    #: From a seeded generator, the inputs of each request, in the model's order.
    requests: Callable[[np.random.Generator], list[list[np.ndarray]]]
    #: A share of each output's range.
    tolerance: float = 1e-4

    def fetch(self):
        return download(self.source, self.file)


def sentences(random):
    def batch(*lengths):
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        return [random.integers(1000, 20000, mask.shape) * mask, mask, np.zeros_like(mask)]

    return [batch(9), batch(40, 17, 3), batch(128)]


def pictures(*shapes):
    """Blocks of colour with some grain, between 0 and 1."""

    def picture(random, shape):
        blocks = random.uniform(size=[-(-size // 12) if size > 4 else size for size in shape])
        spread = blocks[np.ix_(*(np.arange(size) // (12 if size > 4 else 1) for size in shape))]
        return (0.9 * spread + 0.1 * random.uniform(size=shape)).astype(np.float32)

    return lambda random: [[picture(random, shape)] for shape in shapes]


def sound(random, *shape):
    time = np.arange(np.prod(shape)).reshape(shape)
    tones = sum(np.sin(time * step) * np.sin(time * step / 300) for step in random.uniform(0.03, 0.3, 4))
    return (0.2 * tones + random.normal(0, 0.02, shape)).astype(np.float32)


def speech_frames(random):
    return [
        [sound(random, batch, length), random.normal(0, 0.3, (2, batch, 128)).astype(np.float32), np.array(rate)]
        for batch, length, rate in ((1, 576, 16000), (3, 288, 8000))
    ]


def phonemes(random):
    """The scales of the noise are 0, so that there is one right answer."""
    return [[random.integers(1, 120, (1, count)), np.array([count]), np.float32([0, 1, 0])] for count in (15, 40)]


def music(random):
    return [[sound(random, 1, 43844, 1)]]


def mediapipe(path, *shape):
    return PublicModel(Path(path).name, "mediapipe==0.10.14", f"mediapipe/modules/{path}.tflite", pictures((1, *shape)))


def printed(shape):
    """Black lines of text on white, between -1 and 1."""
    from PIL import Image, ImageDraw

    batch, _, height, width = shape
    page = Image.new("RGB", (width, batch * height), "white")
    for line, top in enumerate(range(8, batch * height, 48)):
        ImageDraw.Draw(page).text((6, top), f"Line {line} of 12", "black", font_size=26)
    return (np.asarray(page, np.float32) / 127.5 - 1).reshape(batch, height, width, 3).transpose(0, 3, 1, 2).copy()


def ocr(name, file, *shapes):
    path = f"rapidocr_onnxruntime/models/{file}"
    return PublicModel(name, "rapidocr-onnxruntime==1.4.4", path, lambda _: [[printed(shape)] for shape in shapes])


MODELS = [
    PublicModel("minilm", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", sentences),
    # One flipped rounding grows through the layers: ONNX Runtime differs from itself unoptimised by up to 0.045.
    PublicModel("minilm_quantized", "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", sentences, 0.09),
    PublicModel("piper", "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", phonemes),
    PublicModel("silero_vad", "silero-vad==6.3", "silero_vad/data/silero_vad.onnx", speech_frames),
    PublicModel(
        "magika",
        "magika==1.0.3",
        "magika/models/standard_v3_3/model.onnx",
        lambda random: [[random.integers(32, 127, (batch, 2048), np.int32)] for batch in (1, 3)],
    ),
    *(
        PublicModel(
            f"basic_pitch_{kind}", "basic-pitch==0.4.0", f"basic_pitch/saved_models/icassp_2022/nmp.{kind}", music
        )
        for kind in ("onnx", "tflite")
    ),
    ocr("ocr_detection", "ch_PP-OCRv4_det_infer.onnx", (1, 3, 96, 160), (2, 3, 64, 64)),
    ocr("ocr_direction", "ch_ppocr_mobile_v2.0_cls_infer.onnx", (3, 3, 48, 192)),
    ocr("ocr_recognition", "ch_PP-OCRv4_rec_infer.onnx", (1, 3, 48, 320), (2, 3, 48, 104)),
    mediapipe("face_detection/face_detection_full_range_sparse", 192, 192, 3),
    mediapipe("face_landmark/face_landmark", 192, 192, 3),
    mediapipe("hand_landmark/hand_landmark_lite", 224, 224, 3),
    mediapipe("iris_landmark/iris_landmark", 64, 64, 3),
    mediapipe("palm_detection/palm_detection_lite", 192, 192, 3),
    mediapipe("pose_detection/pose_detection", 224, 224, 3),
    mediapipe("pose_landmark/pose_landmark_full", 256, 256, 3),
    mediapipe("selfie_segmentation/selfie_segmentation", 256, 256, 3),
]


def makers_runtime(path):
    """A function from inputs to outputs, both in the model's order."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return lambda inputs: session.run(
            None, {x.name: value for x, value in zip(session.get_inputs(), inputs, strict=True)}
        )
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path))
    interpreter.allocate_tensors()

    def run(inputs):
        for port, value in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(port["index"], value)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

    return run
