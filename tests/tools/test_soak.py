"""A moment of the soak run, which `make soak` gives in full."""

from dataclasses import replace

from harness.server import Server
from harness.shielded import Shielded
from soak import impatient
from soak.traffic import OUTCOMES, Traffic


def test_every_request_has_its_expected_outcome_and_a_wrong_one_would_show():
    with Server() as server:
        traffic = Traffic(server)
        outcomes = traffic.stormy_round(600, seed=0)
        assert outcomes.keys() <= set(OUTCOMES)
        assert outcomes["right"] > 400 and outcomes["refused as expected"] > 10

        model = traffic.steady[0]
        good = model.requests[0]
        wrong = replace(good, outcome={"output": good.outcome["output"] + 0.001})
        traffic.models = [replace(model, requests=[wrong, replace(good, outcome="mask")])]
        faults = {"deformable gave a wrong output", "deformable answered a bad request"}
        assert traffic.calm_round(30, seed=0).keys() == faults


def test_clients_may_leave_at_any_moment():
    with Shielded() as server:
        outcomes = impatient.play(server, 3000)
    assert outcomes.keys() == set(impatient.OUTCOMES)
    assert sum(outcomes[way] for way in impatient.LEFT) > 800
