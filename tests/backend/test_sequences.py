"""The sequence batcher: controls, padding and implicit state."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from harness import graphs
from harness.graphs import value
from harness.repository import port

STRATEGIES = {
    "direct": "direct {}",
    "oldest": "oldest { max_candidate_sequences: 4 max_queue_delay_microseconds: 2000 }",
}
ONE_INSTANCE = "max_batch_size: 4 instance_group { count: 1 kind: KIND_CPU }\n"
ZEROS = 'initial_state { name: "zeros" data_type: TYPE_INT32 dims: [1] zero_data: true }'


def play(name, sequence, steps, output="y"):
    """A call that sends one sequence, and returns its answers."""

    def step(client, index, x):
        flags = {"sequence_start": index == 0, "sequence_end": index == len(steps) - 1}
        return client.infer(name, {"x": x}, sequence_id=sequence, **flags)[output][0].tolist()

    return lambda client: [step(client, index, x) for index, x in enumerate(steps)]


def ints(*numbers):
    return [np.int32([[number]]) for number in numbers]


def sequence_config(strategy, rest):
    return (
        ONE_INSTANCE
        + f"sequence_batching {{ max_sequence_idle_microseconds: 60000000 {STRATEGIES[strategy]} {rest} }}\n"
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.on_real_gpu
def test_controls_reach_the_graph(server, protocol, name, strategy):
    controls = {
        "start": (np.int32, "CONTROL_SEQUENCE_START int32_false_true: [0, 1]"),
        "end": (np.float32, "CONTROL_SEQUENCE_END fp32_false_true: [0, 1]"),
        "ready": (bool, "CONTROL_SEQUENCE_READY bool_false_true: [false, true]"),
        "id": (np.uint64, "CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64"),
    }
    nodes = [make_node("Cast", [key], [f"{key}_int"], to=TensorProto.INT32) for key in controls]
    nodes.append(make_node("Concat", ["x", *(f"{key}_int" for key in controls)], ["y"], axis=1))
    inputs = [
        value("x", ["n", 1], np.int32),
        *(value(key, ["n", 1], dtype) for key, (dtype, _) in controls.items()),
    ]
    listed = "".join(
        f'control_input {{ name: "{key}" control {{ kind: {kind} }} }}' for key, (_, kind) in controls.items()
    )
    server.load(
        name, graphs.model(nodes, inputs, [value("y", ["n", 5], np.int32)]), sequence_config(strategy, listed)
    )
    # More sequences than slots, so some wait in the backlog.
    answers = server.together([play(name, sequence, ints(7, 8, 9)) for sequence in range(1, 7)], protocol)
    assert answers == [[[7, 1, 0, 1, n], [8, 0, 0, 1, n], [9, 0, 1, 1, n]] for n in range(1, 7)]


def accumulator(op="Add", dtype=np.int32, **attributes):
    nodes = [make_node(op, ["before", "x"], ["after"], **attributes), make_node("Identity", ["after"], ["y"])]
    inputs, outputs = (
        [value(key, ["n", None], dtype) for key in keys] for keys in (["x", "before"], ["y", "after"])
    )
    return graphs.model(nodes, inputs, outputs)


def state(dims, rest, dtype="INT32"):
    return (
        f'state {{ input_name: "before" output_name: "after" data_type: TYPE_{dtype} dims: {dims} {rest} }}'
    )


@pytest.mark.parametrize(
    "extra", ["", "use_same_buffer_for_input_output: true"], ids=["two_buffers", "one_buffer"]
)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.on_real_gpu
def test_state_is_carried_between_requests(server, name, strategy, extra):
    server.load(name, accumulator(), sequence_config(strategy, state([1], ZEROS + extra)))
    assert [output["name"] for output in server.config(name)["output"]] == ["y"]
    sequences = {n: list(range(n, 3 * n + 1)) for n in range(1, 7)}
    answers = server.together([play(name, n, ints(*steps)) for n, steps in sequences.items()])
    assert answers == [[[total] for total in np.cumsum(steps)] for steps in sequences.values()]


@pytest.mark.on_real_gpu
def test_idle_slots_are_padded(server, name):
    server.load(name, accumulator(), sequence_config("direct", state([1], ZEROS)))

    def send(sequence, number, **flags):
        return server.http.infer(name, {"x": np.int32([[number]])}, sequence_id=sequence, **flags)["y"].item()

    assert [send(sequence, sequence, sequence_start=True) for sequence in (1, 2, 3)] == [1, 2, 3]
    assert [send(sequence, 10, sequence_end=True) for sequence in (3, 1, 2)] == [13, 11, 12]
    assert 3 in [batch["batch_size"] for batch in server.statistics(name)["batch_stats"]]


def test_state_can_also_be_an_output(server, name):
    config = sequence_config("direct", state([1], ZEROS)) + port("output", "after", "INT32", [1])
    server.load(name, accumulator(), config)
    assert play(name, 1, ints(1, 2, 3), "after")(server.http) == [[1], [3], [6]]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_states_of_different_sizes_and_strings(server, name, strategy):
    empty = 'initial_state { name: "empty" data_type: TYPE_STRING dims: [1] zero_data: true }'
    server.load(
        name, accumulator("Concat", object, axis=1), sequence_config(strategy, state([-1], empty, "STRING"))
    )
    words = {n: [f"{n}.{step}".encode() for step in range(2 * n)] for n in range(1, 6)}
    calls = [play(name, n, [np.array([[word]], object) for word in steps]) for n, steps in words.items()]
    assert [answers[-1] for answers in server.together(calls)] == [[b"", *steps] for steps in words.values()]


@pytest.mark.on_gpu
def test_a_string_correlation_id(server, name):
    model = graphs.model(
        [make_node("Identity", ["id"], ["y"])],
        [value("x", ["n", 1], np.int32), value("id", ["n", 1], object)],
        [value("y", ["n", 1], object)],
    )
    control = 'control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } }'
    server.load(name, model, sequence_config("direct", control))
    assert [play(name, key, ints(0, 0))(server.http) for key in ("a", "bcd")] == [
        [[b"a"]] * 2,
        [[b"bcd"]] * 2,
    ]


def test_warm_up_with_a_sequence(server, name):
    sample = 'inputs { key: "x" value { data_type: TYPE_INT32 dims: [1] random_data: true } }'
    sample += 'inputs { key: "start" value { data_type: TYPE_INT32 dims: [1] zero_data: true } }'
    control = (
        'control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }'
    )
    inputs = [value(key, ["n", 1], np.int32) for key in ("x", "start")]
    model = graphs.model([make_node("Add", ["x", "start"], ["y"])], inputs, [value("y", ["n", 1], np.int32)])
    config = sequence_config("direct", control) + port("input", "x", "INT32", [1])
    server.load(name, model, config + f'model_warmup {{ name: "w" batch_size: 2 {sample} }}')
    assert play(name, 1, ints(5, 5))(server.http) == [[6], [5]]


@pytest.mark.parametrize(
    "strategy",
    [
        "direct { max_queue_delay_microseconds: 200000 minimum_slot_utilization: 0.75 }",
        "oldest { max_candidate_sequences: 4 max_queue_delay_microseconds: 200000 preferred_batch_size: 3 }",
    ],
    ids=STRATEGIES,
)
def test_a_bad_step_fails_alone_and_every_state_stays_right(server, name, strategy):
    model = accumulator()
    model.graph.node[0].input[1] = "found"
    model.graph.node.insert(0, make_node("Gather", ["table", "x"], ["found"]))
    model.graph.initializer.append(numpy_helper.from_array(np.arange(10, dtype=np.int32), "table"))
    server.load(name, model, f"{ONE_INSTANCE} sequence_batching {{ {strategy} {state([1], ZEROS)} }}")

    def step(numbers, **flags):
        def call(sequence, x):
            return lambda client: client.infer(name, {"x": x}, sequence_id=sequence, **flags)["y"].item()

        return server.together([call(*pair) for pair in enumerate(ints(*numbers), 1)])

    assert step([1, 2, 3], sequence_start=True) == [1, 2, 3]
    first, refusal, last = step([1, 99, 1])
    assert (first, last) == (2, 4)
    assert "out of data bounds" in refusal.message()
    assert step([1, 1, 1], sequence_end=True) == [3, 3, 5]
    assert 3 in [batch["batch_size"] for batch in server.statistics(name)["batch_stats"]]


@pytest.mark.on_real_gpu
def test_a_state_with_no_initial_value_starts_as_zeros(server, name):
    """Triton would hand over memory that earlier sequences had."""
    server.load(name, accumulator(), sequence_config("direct", state([64], "")))
    for sequence in range(1, 9):
        assert play(name, sequence, ints(5, 5))(server.http) == [[5] * 64, [10] * 64]


def two_states(outputs, extra=""):
    """A running sum in `h`, and its negative in `c`."""
    model = graphs.parse(
        f"""(int32[n,1] x, int32[n,1] h, int32[n,1] c)
            => (int32[n,2] y, int32[n,1] {outputs[0]}, int32[n,1] {outputs[1]}) {{
            {outputs[0]} = Add(h, x)  {outputs[1]} = Sub(c, x)  y = Concat<axis=1>(h, c) }}"""
    )
    states = "".join(
        f'state {{ input_name: "{source}" output_name: "{result}"'
        f" data_type: TYPE_INT32 dims: [1] {ZEROS} {extra} }}"
        for source, result in zip("hc", outputs, strict=True)
    )
    return model, sequence_config("direct", states)


def test_states_that_triton_would_swap_are_refused(load_error):
    assert "would hand output 'new_h' to input 'c', not to 'h'" in load_error(
        *two_states(["new_h", "updated_c"])
    )


@pytest.mark.parametrize(
    ("outputs", "extra"),
    [(["h_out", "c_out"], ""), (["new_h", "updated_c"], "use_same_buffer_for_input_output: true")],
    ids=["in_order", "same_buffer"],
)
@pytest.mark.on_real_gpu
def test_each_state_follows_its_own_output(server, name, outputs, extra):
    server.load(name, *two_states(outputs, extra))
    assert play(name, 1, ints(1, 2, 3))(server.http) == [[0, 0], [1, -1], [3, -3]]
