"""`shard_state=True`: less state on each device, and one device's result."""

import json

import numpy as np
import pytest

from integration_tests import distributed
from integration_tests import processes
from integration_tests import sharded
from integration_tests.test_distribution import environment
from keras_optim import AdamW
from keras_optim import load_weights
from keras_optim import save_checkpoint
from tests.helpers import BACKEND
from tests.helpers import Run
from tests.helpers import assert_close

on_jax_and_torch = pytest.mark.backend("jax", "torch")
# Rounding noise can tip an entry of 8-bit state into the next code.
TOLERANCES = dict.fromkeys(sharded.SCENARIOS, 1e-3) | {
    "AdamW, everything": 1e-2
}


def launch(folder, stage, devices, kind="data"):
    count = devices if BACKEND == "torch" or devices == 2 else 1
    ports = processes.free_ports(count) if count > 1 else []
    shared = {
        "folder": str(folder),
        "stage": stage,
        "kind": kind,
        "ports": ports,
    }
    shared["local_devices"] = devices // count
    # One stage has new processes, whose sets differ in their order.
    (processes.run_together if "on_two" in stage else processes.run_forked)(
        [
            (
                ["-m", sharded.__name__, json.dumps(shared | {"rank": rank})],
                environment(devices // count),
            )
            for rank in range(count)
        ]
    )
    return [
        json.loads((folder / f"{r}.json").read_text()) for r in range(count)
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def truth(folder):
    results = {}
    for scenario in sharded.SCENARIOS:
        model = sharded.build(scenario, False)
        sharded.train(model, range(4))
        model.save_weights(folder / f"{scenario} 1.weights.h5")
        sharded.train(model, range(4, sharded.STEPS))
        results[scenario] = sharded.updates(model)
    return results


@pytest.fixture(scope="module")
def four(folder, truth):
    return launch(
        folder, ["on_four", *["fully_sharded"] * (BACKEND == "torch")], 4
    )


@on_jax_and_torch
@pytest.mark.parametrize("scenario", sharded.SCENARIOS)
def test_four_devices_give_one_s_result_with_a_part_of_the_state(
    scenario, four, truth
):
    ranks = [rank["on_four"][scenario] for rank in four]
    for key in ("updates", "resumed"):
        assert_close(ranks[0][key], truth[scenario], TOLERANCES[scenario])
    assert len({x for rank in ranks for x in rank["hashes"]}) == 1
    assert max(rank["share"] for rank in ranks) <= 0.3


@on_jax_and_torch
@pytest.mark.parametrize(
    ("scenario", "on_jax"), [("AdamW", 1.1), ("Muon", 1.5), ("SOAP", 14)]
)
def test_the_traffic_of_a_step_is_bounded(scenario, on_jax, four):
    """On torch only the new weights travel. JAX cuts matrices by rows."""
    limit = on_jax if BACKEND == "jax" else 1.1
    assert 0.9 < four[0]["on_four"][scenario]["traffic"] <= limit


@on_jax_and_torch
def test_through_the_trainer(four):
    alone = sharded.fitted(distributed.OneDevice(), True)
    assert_close(four[0]["on_four"]["fitted"], alone, 1e-2)


@on_jax_and_torch
def test_a_checkpoint_moves_from_four_devices_to_two_and_to_one(
    folder, four, truth
):
    launch(folder, ["on_two"], 2)
    for scenario, expected in truth.items():
        model = sharded.build(scenario, False)
        model.load_weights(folder / f"{scenario} 2.weights.h5")
        sharded.train(model, range(5, sharded.STEPS))
        assert_close(sharded.updates(model), expected, TOLERANCES[scenario])


@on_jax_and_torch
def test_sharded_weights_are_updated_where_they_lie(tmp_path, truth):
    devices = 4 if BACKEND == "jax" else 2
    results = launch(tmp_path, ["with_sharded_weights"], devices, "model")[0][
        "with_sharded_weights"
    ]
    for scenario, result in results.items():
        assert_close(result["updates"], truth[scenario], TOLERANCES[scenario])
    assert results["AdamW"]["traffic"] < 0.01


@on_jax_and_torch
def test_weights_that_lie_in_two_processes_can_be_inspected(tmp_path):
    stages = ["inspected", "with_replaced_weights"]
    ranks = launch(tmp_path, stages, 2, "model")
    alone = sharded.inspected(distributed.OneDevice(), tmp_path)
    for rank in ranks:
        assert rank["inspected"]["is_spread"]
        assert rank["with_replaced_weights"] == 0
        for key in ("norms", "ratios"):
            assert rank["inspected"][key] == pytest.approx(alone[key], 1e-4)
    models = [sharded.build("AdamW", False) for _ in range(2)]
    for model, name in zip(models, ("KerasDistribution", "OneDevice")):
        load_weights(model, tmp_path / f"{name}.safetensors")
    assert_close(*map(sharded.updates, models))


@pytest.mark.backend("torch")
def test_fully_shard(four):
    result = four[0]["fully_sharded"]
    assert_close(*result["updates"])
    assert result["share"] <= 0.3


@pytest.mark.backend("tensorflow")
def test_tensorflow_refuses(monkeypatch):
    from keras_optim._backends import BACKEND as ENGINE

    Run(AdamW(shard_state=True), [np.ones(2)])  # One device needs no sharding.
    monkeypatch.setattr(ENGINE, "replicas", lambda model: range(2))
    with pytest.raises(ValueError, match="cannot be sharded on tensorflow"):
        Run(AdamW(shard_state=True), [np.ones(2)])


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
@pytest.mark.parametrize("fails_in", ["to_host", "await_all"])
def test_a_process_that_fails_leaves_the_earlier_checkpoint(
    name, fails_in, tmp_path, monkeypatch
):
    def gone(*_):
        raise ConnectionError("a rank is gone")

    model = sharded.build("AdamW", True)
    save_checkpoint(model, tmp_path / name)
    before = (tmp_path / name).read_bytes()
    model.weights[0].assign(np.zeros(model.weights[0].shape))
    monkeypatch.setattr(sharded.ENGINE, fails_in, gone)
    with pytest.raises(ConnectionError):
        save_checkpoint(model, tmp_path / name)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [before]
