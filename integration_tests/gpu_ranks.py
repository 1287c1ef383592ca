"""One of two torch ranks, each with the stand-in for a GPU."""

import sys

import keras
import pytest
import torch

from tests.cases import make
from tests.gpu import simulation
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of


def trained(name, has_replicas, **options):
    """The updates and the path. Sharded state cuts the table into rows."""
    stack = [keras.layers.Dense(32, use_bias=False) for _ in range(4)]
    table = keras.layers.Embedding(201, 32)
    model = keras.Sequential([keras.Input((), dtype="int32"), table, *stack])
    shapes = [w.shape for w in model.weights]
    model.set_weights(start := normal(shapes, 0))
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = make(name, model=wrapper if has_replicas else model, **options)
    for grads in gradient_series(shapes, 4):
        optimizer.apply(grads, model.weights)
    return [w - x for w, x in zip(model.get_weights(), start)], path_of(
        optimizer
    )


def check(gpu, name, replays, tolerance=1e-4, **options):
    gpu.cost.replays = 0
    updates, path = trained(name, True, **options)
    assert "torch on gpu (compiled by Triton)" in path, path
    assert ("sharded over 2" in path) == ("shard_state" in options), path
    assert gpu.cost.replays == replays
    options |= {"shard_state": False, "fast_path": False}
    assert_close(updates, trained(name, False, **options)[0], tolerance)


if __name__ == "__main__":
    rank, port = map(int, sys.argv[1:])
    torch.distributed.init_process_group(
        "gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2
    )
    gpu = simulation.start(pytest.MonkeyPatch())
    check(gpu, "AdamW", replays=2)
    check(gpu, "Muon", replays=0)  # The ranks share its products.
    check(gpu, "AdamW", 0, shard_state=True, global_clipnorm=1.0)
    # A fused multiply-add may tip a value into the next code.
    check(gpu, "AdamW", 0, 5e-3, shard_state=True, state_dtype="sfp8")
    check(gpu, "Muon", 0, shard_state=True)
    torch.distributed.destroy_process_group()
