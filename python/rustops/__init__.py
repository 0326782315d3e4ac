"""OpenMMLab's custom ONNX ops, for ONNX Runtime and Polygraphy."""

from pathlib import Path

__all__ = ["library_path"]


def library_path() -> str:
    """The op library, to pass to `onnxruntime.SessionOptions.register_custom_ops_library`."""
    path = Path(__file__).parent / "lib" / "librustops_ort.so"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: install the rustops wheel, not its source folder")
    return str(path)
