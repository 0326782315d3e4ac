"""A small text detector with DCNv2 layers: its training, its client and its evaluation."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2] / "model_repository"
MODEL = "text_detector"
MODEL_FILE = REPOSITORY / MODEL / "1/model.onnx"
# The same network, with its pre- and post-processing.
PIPELINE = "word_finder"
