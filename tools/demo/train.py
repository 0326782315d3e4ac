"""Trains the demo's detector on synthetic pages, and writes it into model_repository/.

usage: .deps/oracles/bin/python -m demo.train
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from demo import MODEL_FILE
from demo.boxes import core_map
from demo.network import Detector
from demo.pages import PAGE_SIZE, random_page

# demo.evaluate takes its pages from beyond these.
SEEDS = range(700)
STEPS = 7000
BATCH = 12
CROP = 128
LEARNING_RATE = 8e-3


def labelled_page(seed: int) -> Tensor:
    """Red, green, blue and the target."""
    page = random_page(seed)
    return torch.from_numpy(np.dstack([np.asarray(page.image), core_map(page.words, page.image.size)]))


def random_batch(pages: list[Tensor], random: np.random.Generator) -> tuple[Tensor, Tensor]:
    def crop() -> Tensor:
        y, x = random.integers(0, PAGE_SIZE - CROP + 1, 2)
        return pages[random.integers(len(pages))][y : y + CROP, x : x + CROP]

    crops = torch.stack([crop() for _ in range(BATCH)]) / 255
    # Shuffled, dimmed and inverted colours make each page many.
    gain = torch.tensor(random.choice([-1, 1], BATCH) * random.uniform(0.6, 1, BATCH)).float()
    images = (crops[..., random.permutation(3).tolist()] * 2 - 1) * gain.view(-1, 1, 1, 1)
    return images.permute(0, 3, 1, 2), crops[..., 3].contiguous()


def loss_of(logits: Tensor, target: Tensor) -> Tensor:
    probability = logits.sigmoid()
    dice = 1 - (2 * (probability * target).sum() + 1) / (probability.sum() + target.sum() + 1)
    return 4 * functional.binary_cross_entropy_with_logits(logits, target) + dice


def train() -> Detector:
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    pages = [labelled_page(seed) for seed in SEEDS]
    detector = Detector().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(detector.parameters(), weight_decay=0.02, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEPS, pct_start=0.1)
    for step in range(STEPS):
        images, target = random_batch(pages, random)
        loss = loss_of(detector(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return detector


def export(detector: Detector) -> None:
    axes = {"input": {0: "batch", 2: "height", 3: "width"}, "output": {0: "batch", 1: "height", 2: "width"}}
    torch.onnx.export(
        nn.Sequential(detector, nn.Sigmoid()).eval(),
        (torch.zeros(1, 3, CROP, CROP),),
        MODEL_FILE,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes=axes,
        opset_version=11,
        dynamo=False,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    export(train())
