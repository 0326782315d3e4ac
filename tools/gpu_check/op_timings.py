"""The deformable convolutions that both stages time, and torchvision's time for them."""

from collections.abc import Callable

from benches.timing import Trial, best_ms, timed

PRECISIONS = ("f32", "tf32", "f16")
# Runs between waits, so that a wait's own cost does not count.
BURST = 20

# Channels, height and width.
Size = tuple[int, int, int]


def sizes(on_gpu: bool) -> list[Size]:
    """DBNet++'s three layers, or one that the simulator can finish."""
    return [(128, 92, 160), (256, 46, 80), (512, 23, 40)] if on_gpu else [(16, 9, 11)]


def label(size: Size, precision: str) -> str:
    return f"{' x '.join(map(str, size))}, {precision}"


def in_bursts(queue: Callable[[], object], wait: Callable[[], object]) -> Trial:
    def burst() -> None:
        for _ in range(BURST):
            queue()
        wait()

    trial = timed(burst)
    return lambda: trial() / BURST


def torchvision_ms(size: Size, precision: str, on_gpu: bool) -> float:
    import torch
    from torchvision.ops import deform_conv2d

    channels, *plane = size
    device = "cuda" if on_gpu else "cpu"
    dtype = torch.float16 if precision == "f16" else torch.float32
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    shapes = (1, *size), (1, 18, *plane), (1, 9, *plane), (channels, channels, 3, 3), (channels,)
    image, offset, mask, weight, bias = (torch.rand(shape, dtype=dtype, device=device) for shape in shapes)
    offset = 6 * offset - 3
    trial = in_bursts(
        lambda: deform_conv2d(image, offset, weight, bias, padding=1, mask=mask),
        getattr(torch, device).synchronize,
    )
    return best_ms({"torchvision": trial})["torchvision"]
