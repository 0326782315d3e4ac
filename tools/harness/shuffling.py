"""Seeded graphs that move their batch axis about and work along any axis, so that many of them mix rows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from harness import graphs
from harness.networks import Network

ROW = (2, 4, 6)
MOST_ELEMENTS = 2000


class Shuffler(Network):
    """Each step changes `last`. `shape` is its shape for one row, as a tracer would see it."""

    def __init__(self, seed: int) -> None:
        super().__init__(0)
        self.rng, self.last, self.shape = np.random.default_rng(seed), "x", [1, *ROW]

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def axis(self) -> int:
        return int(self.rng.integers(len(self.shape)))

    def ints(self, *numbers: int) -> str:
        return self.constant(np.array(numbers, np.int64))

    def size(self, axis: int, of: str = "") -> str:
        return self.op("Gather", self.op("Shape", of or self.last), self.ints(axis))

    def apply(self, op: str, *others: str, **attributes: Any) -> None:
        self.last = self.op(op, self.last, *others, **attributes)

    def reshape(self, sizes: list[str], shape: list[int]) -> None:
        """One size may be left open, and one frozen."""
        for replacement in (lambda at: shape[at], lambda _: -1):
            if self.rng.random() < 0.5:
                at = int(self.rng.integers(len(sizes)))
                sizes[at] = self.ints(replacement(at))
        self.apply("Reshape", self.op("Concat", *sizes, axis=0))
        self.shape = shape

    def merge(self) -> None:
        if len(self.shape) > 2:
            at = min(self.axis(), len(self.shape) - 2)
            sizes, shape = [self.size(axis) for axis in range(len(self.shape))], list(self.shape)
            sizes[at : at + 2] = [self.op("Mul", *sizes[at : at + 2])]
            shape[at : at + 2] = [shape[at] * shape[at + 1]]
            self.reshape(sizes, shape)

    def divide(self) -> None:
        at, order = self.axis(), self.pick(1, -1)
        factor = self.pick(*(n for n in (1, 2, 3) if self.shape[at] % n == 0))
        part = self.size(0, "x") if factor == 1 and at == 0 and self.last == "x" else self.ints(factor)
        sizes, shape = [self.size(axis) for axis in range(len(self.shape))], list(self.shape)
        sizes[at : at + 1] = [part, self.op("Div", sizes[at], part)][::order]
        shape[at : at + 1] = [factor, shape[at] // factor][::order]
        if len(shape) <= 5:
            self.reshape(sizes, shape)

    def transpose(self) -> None:
        order = self.rng.permutation(len(self.shape)).tolist()
        self.apply("Transpose", perm=order)
        self.shape = [self.shape[axis] for axis in order]

    def normalize(self) -> None:
        self.apply(self.pick("Softmax", "LpNormalization"), axis=self.axis())

    def centre(self) -> None:
        self.apply("Sub", self.op(self.pick("ReduceMean", "ReduceMax"), self.last, axes=[self.axis()]))

    def accumulate(self) -> None:
        self.apply("CumSum", self.constant(np.array(self.axis())))

    def flip(self) -> None:
        self.apply("Slice", self.ints(-1), self.ints(-(2**62)), self.ints(self.axis()), self.ints(-1))

    def shift(self) -> None:
        at, pads = self.axis(), [0] * 2 * len(self.shape)
        pads[at] = 1
        self.apply("Pad", self.ints(*pads))
        self.apply("Slice", self.ints(0), self.ints(-1), self.ints(at))

    def repeat(self) -> None:
        at = self.axis()
        if self.pick(True, False):
            self.apply("Concat", self.op("Neg", self.last), axis=at)
        else:
            self.apply("Tile", self.ints(*(2 if axis == at else 1 for axis in range(len(self.shape)))))
        self.shape[at] *= 2

    def add_first(self) -> None:
        self.apply("Add", self.op("Gather", self.last, self.ints(0), axis=self.axis()))

    def add_places(self) -> None:
        at = self.axis()
        places = self.places(at, rank=len(self.shape) - at)
        self.apply("Add", self.op("Cast", places, to=TensorProto.FLOAT))

    def places(self, at: int, rank: int) -> str:
        zero, one = (self.constant(np.array(number)) for number in (0, 1))
        places = self.op("Range", zero, self.op("Squeeze", self.size(at)), one)
        return self.op("Reshape", places, self.ints(-1, *[1] * (rank - 1)))

    def assign(self) -> None:
        """`last[i] = -last[i]` for each i along the first axis, or for the first alone."""
        places = self.pick(self.places(0, rank=2), self.constant(np.array([[0]])))
        if self.pick(True, False):
            places = self.op("Concat", places, self.op("Mul", places, self.ints(0)), axis=-1)
        self.apply("ScatterND", places, self.op("Neg", self.op("GatherND", self.last, places)))

    def scale_by_size(self) -> None:
        self.apply("Div", self.op("Cast", self.size(self.axis()), to=TensorProto.FLOAT))

    def attend(self) -> None:
        *front, rows, columns = range(len(self.shape))
        scores = self.op("MatMul", self.last, self.op("Transpose", self.last, perm=[*front, columns, rows]))
        self.last = self.op("Tanh", self.op("MatMul", self.op("Tanh", scores), self.last))

    def contract(self) -> None:
        letters = "abcde"[: len(self.shape)]
        summed = letters.replace(self.pick(*letters), "z")
        self.apply("Einsum", self.op("Sin", self.last), equation=f"{letters},{summed}->{letters}")
        self.apply("Tanh")

    def convolve(self) -> None:
        if len(self.shape) > 2:
            sides = len(self.shape) - 2
            self.apply("MaxPool", kernel_shape=[3] * sides, pads=[1] * 2 * sides)

    def swap_halves(self) -> None:
        at, halves = self.axis(), [f"half{len(self.nodes)}_{half}" for half in range(2)]
        if self.shape[at] % 2 == 0:
            self.nodes.append(helper.make_node("Split", [self.last], halves, axis=at))
            self.last = self.op("Concat", *halves[::-1], axis=at)

    def take_largest(self) -> None:
        at = self.axis()
        places = self.op("ArgMax", self.last, axis=at)
        largest = self.op("GatherElements", self.last, places, axis=at)
        if self.pick(True, False):
            self.apply("ScatterElements", places, self.op("Neg", largest), axis=at)
        else:
            self.apply("Sub", self.op("Expand", largest, self.op("Shape", self.last)))

    def mask(self) -> None:
        self.apply("Trilu")

    def flatten(self) -> None:
        at = self.axis()
        self.apply("Flatten", axis=at)
        self.shape = [math.prod(self.shape[:at]), math.prod(self.shape[at:])]

    def enlarge(self) -> None:
        at, scales = self.axis(), np.ones(len(self.shape), np.float32)
        scales[at], self.shape[at] = 2, 2 * self.shape[at]
        self.apply("Resize", "", self.constant(scales))

    def add_weight(self) -> None:
        self.apply("Add", self.random(*(self.pick(1, size) for size in self.shape)))

    def branch(self) -> None:
        branches = {
            f"{side}_branch": helper.make_graph(
                [helper.make_node(op, [self.last], [result := f"{side}{len(self.nodes)}"])],
                side,
                [],
                [graphs.value(result, None)],
            )
            for side, op in (("then", "Neg"), ("else", "Abs"))
        }
        self.last = self.op("If", self.op("Equal", self.size(self.axis()), self.ints(1)), **branches)

    def finish(self) -> None:
        """Lays the elements out as rows, rightly or not."""
        sizes = self.pick(
            [self.size(0, "x"), self.ints(-1)], [self.ints(-1), self.ints(math.prod(self.shape))]
        )
        self.apply("Reshape", self.op("Concat", *sizes, axis=0))


STEPS: list[Callable[[Shuffler], None]] = [
    *[Shuffler.merge, Shuffler.divide, Shuffler.transpose] * 2,
    *[
        Shuffler.normalize,
        Shuffler.centre,
        Shuffler.accumulate,
        Shuffler.flip,
        Shuffler.shift,
        Shuffler.repeat,
    ],
    *[Shuffler.add_first, Shuffler.add_places, Shuffler.assign, Shuffler.scale_by_size, Shuffler.attend],
    *[Shuffler.swap_halves, Shuffler.take_largest, Shuffler.mask, Shuffler.flatten, Shuffler.enlarge],
    *[Shuffler.add_weight, Shuffler.contract, Shuffler.convolve, Shuffler.branch],
]


def generate(seed: int) -> onnx.ModelProto:
    """From x, which is a batch of ROW, to y, which has a vector for each row."""
    shuffler = Shuffler(seed)
    for _ in range(shuffler.rng.integers(1, 7)):
        if math.prod(shuffler.shape) < MOST_ELEMENTS:
            shuffler.pick(*STEPS)(shuffler)
    shuffler.finish()
    shuffler.nodes[-1].output[0] = "y"
    sides = [shuffler.pick(size, f"side{at}") for at, size in enumerate(ROW)]
    ports = graphs.value("x", ["batch", *sides]), graphs.value("y", ["batch", None])
    return graphs.model(shuffler.nodes, ports[:1], ports[1:], shuffler.constants, opset=16)
