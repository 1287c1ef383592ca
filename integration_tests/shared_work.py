"""Checks on four devices that are not about training. A test starts this."""

import math
import sys

import keras
import numpy as np

from benchmarks.steppers import shapes
from integration_tests import distributed
from keras_optim import SGD
from keras_optim import Muon
from keras_optim import register_fast_path
from tests.helpers import BACKEND
from tests.helpers import array
from tests.helpers import path_of


def deep_variables():
    return [
        keras.Variable(np.ones(s, "float32"), name=f"w{i}")
        for i, s in enumerate(shapes("deep"))
    ]


def check_share_of_work(devices):
    """Counts the work that one device's calls to the fast path amount to."""
    work = []

    @register_fast_path("orthogonalize", backend=BACKEND)
    def counting(stack, coefficients, dtype):
        work.append(math.prod(stack.shape) * stack.shape[1])
        return stack

    with devices.scope():
        variables, optimizer = deep_variables(), Muon()
        optimizer.build(variables)

        def step():
            optimizer.apply(
                [keras.ops.ones(v.shape) for v in variables], variables
            )

        replicas = 1
        if BACKEND == "tensorflow":
            import tensorflow as tf

            tf.function(
                lambda: devices.strategy.run(step)
            ).get_concrete_function()
            replicas = 4
        else:
            step()
    whole = sum(math.prod(s) * min(s) for s in shapes("deep"))
    print("share of the work:", sum(work) / replicas / whole)
    assert 0.25 <= sum(work) / replicas / whole <= 0.35


def check_tensorflow_replicas(strategy):
    import tensorflow as tf

    def step_with(optimizer, by_replica, skips=None):
        def step():
            replica = (
                tf.distribute.get_replica_context().replica_id_in_sync_group
            )
            extra = {"skip": tf.constant(skips)[replica]} if skips else {}
            optimizer.apply(
                [tf.constant(by_replica)[replica][None]], [weight], **extra
            )

        with strategy.scope():
            weight = keras.Variable([0.0])
            optimizer = optimizer()
            optimizer.build([weight])
        tf.function(lambda: strategy.run(step))()
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        values = {
            float(v[0])
            for v in strategy.experimental_local_results(weight.value)
        }
        return values, int(array(inner.skipped_steps))

    assert step_with(lambda: SGD(1, global_clipnorm=1), [3.0, -1, 0, 0]) == (
        {-1},
        0,
    )
    assert step_with(SGD, [1.0] * 4, [False, False, True, False]) == ({0}, 1)
    assert step_with(
        lambda: keras.optimizers.LossScaleOptimizer(SGD()), [1, np.inf, 1, 1]
    ) == ({0}, 1)


def check_torch_ranks(rank):
    import torch

    def step(wrap, skip=False):
        keras.utils.set_random_seed(rank)
        model = keras.Sequential(
            [keras.Input((4,)), *(keras.layers.Dense(4) for _ in range(3))]
        )
        module = wrap(model)
        optimizer = Muon(model=module)
        module(torch.randn(8, 4)).square().sum().backward()
        optimizer.apply(
            [w.value.grad for w in model.weights], model.weights, skip=skip
        )
        return optimizer, model.weights[0].value.detach()

    wrap = torch.nn.parallel.DistributedDataParallel
    optimizer, weight = step(wrap)
    copies = [torch.empty_like(weight) for _ in range(4)]
    torch.distributed.all_gather(copies, weight)
    assert all(torch.equal(weight, copy) for copy in copies)
    assert "4 devices" in path_of(optimizer)
    assert int(array(step(wrap, skip=rank == 2)[0].skipped_steps)) == 1
    if rank == 0:  # A model of this rank's own: a collective would hang.
        assert "devices" not in path_of(step(lambda model: model)[0])


if __name__ == "__main__":
    rank, ports = int(sys.argv[1]), sys.argv[2:]
    devices = distributed.start("data", rank, ports, 4)
    if BACKEND == "tensorflow":
        check_tensorflow_replicas(devices.strategy)
    if BACKEND == "torch":
        check_torch_ranks(rank)
    check_share_of_work(devices)
