"""Bicubic resizing, CARAFE, rotated feature alignment and BEV pooling, beside their oracles."""

import numpy as np

from benches.sampling import Trials, compare, pytorch, standard
from benches.timing import Settings
from harness.sampling import Node, bev_pool, bicubic, carafe, rotated_feature_align


def bicubic_peers(node: Node, threads: int) -> Trials:
    scales = np.array([1, 1, *node.attributes["scale_factor"]], np.float32)
    resize = Node("Resize", node.inputs | {"roi": scales[:0], "scales": scales}, {"mode": "cubic"})
    model = resize.model(domain="", constants=["roi", "scales"], fixed_shapes=True)
    return standard(model, node.inputs, threads) | {"PyTorch": pytorch(node)}


def run(settings: Settings) -> None:
    resized = {
        "SRCNN, 3 x 270 x 480, by 4": bicubic((1, 3, 270, 480), (4.0, 4.0)),
        "position embedding, 768 x 14 x 14 to 32 x 32": bicubic((1, 768, 14, 14), (32 / 14, 32 / 14)),
        "3 x 1080 x 1920, by 1/4": bicubic((1, 3, 1080, 1920), (0.25, 0.25)),
        "3 x 32 x 32, by 2": bicubic((1, 3, 32, 32), (2.0, 2.0)),
    }
    compare("Bicubic resizing", resized, bicubic_peers, settings.threads)
    others = {
        "CARAFE, 256 x 50 x 76": carafe((1, 256, 50, 76)),
        "CARAFE, 20 x 256 x 14 x 14": carafe((20, 256, 14, 14)),
        "rotated feature align, 256 x 128 x 128, 1 point": rotated_feature_align((1, 256, 128, 128), 1),
        "rotated feature align, 256 x 32 x 32, 5 points": rotated_feature_align((1, 256, 32, 32), 5),
        "BEV pool, 6 x 59 x 16 x 44, 64 channels": bev_pool((6, 59, 16, 44), 64, 128),
        "BEV pool, 6 x 118 x 32 x 88, 80 channels": bev_pool((6, 118, 32, 88), 80, 256),
    }
    compare("Other resampling ops", others, lambda node, _: {"PyTorch": pytorch(node)}, settings.threads)
