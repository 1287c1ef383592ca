"""The program that `test_sharded_state.py` starts on each process."""

import contextlib
import hashlib
import json
import pathlib
import re
import sys
from unittest import mock

import keras
import numpy as np
from keras import layers

import keras_optim
from integration_tests import distributed
from keras_optim._backends import BACKEND as ENGINE
from tests.helpers import BACKEND
from tests.helpers import normal

EVERYTHING = {
    "global_clipnorm": 20.0,
    "gradient_accumulation_steps": 2,
    "use_ema": True,
    "ema_momentum": 0.5,
    "ema_overwrite_frequency": 2,
}
SCENARIOS = {
    "AdamW": ("AdamW", {}),
    "Muon": ("Muon", {"ns_dtype": "float32"}),
    "SOAP": ("SOAP", {"precondition_frequency": 2, "max_precondition_dim": 32}),
    "AdamW, everything": (
        "AdamW",
        EVERYTHING
        | {"state_dtype": "sfp8", "weight_decay_mode": "decay_then_clip"},
    ),
    "Muon, everything": (
        "Muon",
        EVERYTHING
        | {"ns_dtype": "float32", "normuon": True, "strip_width": 12},
    ),
    "AutoMuon": ("AutoMuon", {"ns_dtype": "float32", "pretrained": "table"}),
    "16 bits": (
        "Adam",
        {
            "state_dtype": "bfloat16",
            "gradient_accumulation_steps": 2,
            "groups": [
                keras_optim.Group(
                    "hidden_[1-5]", options={"weight_rounding": "stochastic"}
                )
            ],
        },
    ),
}
STEPS = 7
COLLECTIVES = (
    "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
)


def build(scenario, shard_state):
    """A table with a third of the weights, and shapes that nothing divides."""
    inputs = keras.Input((), dtype="int32")
    dtype = "bfloat16" if scenario == "16 bits" else None
    h = layers.Embedding(204, 32, name="table", dtype=dtype)(inputs)
    for i in range(12):
        h = layers.Dense(
            32, "tanh", use_bias=False, name=f"hidden_{i}", dtype=dtype
        )(h)
    h = layers.Dense(5, name="narrow", use_bias=False)(h[:, :5])
    model = keras.Model(inputs, layers.Dense(3, name="head")(h))
    model.set_weights(normal([w.shape for w in model.weights], 0, 0.2))
    name, options = SCENARIOS[scenario]
    make = getattr(keras_optim, name)
    if name != "AutoMuon":
        options = {"learning_rate": 0.01, "epsilon": 1e-3} | options
    model.compile(make(shard_state=shard_state, **options), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def gradients(model, step):
    """They have full rank, for SOAP's sake. The third holds a NaN."""
    values = normal([w.shape for w in model.weights], step + 1)
    values[3][5, 5] += np.nan if step == 2 else 0
    if BACKEND == "torch" and hasattr(model.weights[1].value, "placements"):
        from keras_optim._backends.torch import replicas

        return [
            replicas.spread(
                keras.ops.convert_to_tensor(x),
                w.value.device_mesh,
                w.value.placements,
            )
            if replicas.is_sharded(w.value)
            else x
            for x, w in zip(values, model.weights)
        ]
    return values


def train(model, steps):
    for step in steps:
        model.optimizer.apply(gradients(model, step), model.weights)


def updates(model):
    starts = normal([w.shape for w in model.weights], 0, 0.2)
    return [
        (ENGINE.to_host(w) - x).tolist() for w, x in zip(model.weights, starts)
    ]


def share_of_state(optimizer):
    """The largest part of the state that one device of this process holds."""
    held = total = 0
    for variable in optimizer.variables:
        value, size = variable.value, np.dtype(variable.dtype).itemsize
        total += np.prod(variable.shape) * size
        if BACKEND == "jax":
            held += max(shard.data.nbytes for shard in value.addressable_shards)
        else:
            held += (
                getattr(value, "to_local", lambda x=value: x)().numel() * size
            )
    return float(held / total)


def traffic(model):
    """The values that a step's collectives return, over the weights'."""
    optimizer, grads = model.optimizer, gradients(model, 0)
    if BACKEND == "jax":
        import jax

        state, weights = (
            [v.value for v in x] for x in (optimizer.variables, model.weights)
        )
        program = (
            jax.jit(optimizer.stateless_apply)
            .lower(state, grads, weights)
            .compile()
        )
        results = re.findall(
            rf"= (.*?) (?:{COLLECTIVES})(?:-start)?\(", program.as_text()
        )
        shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
        count = sum(np.prod(json.loads(f"[{shape}]")) for shape in shapes)
    else:
        from torch.utils._python_dispatch import TorchDispatchMode
        from torch.utils._pytree import tree_leaves

        sizes = []

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(
                self, operation, types, args=(), kwargs=None
            ):
                if any(hasattr(kind, "placements") for kind in types):
                    return NotImplemented
                result = operation(*args, **(kwargs or {}))
                if "c10d" in operation.namespace and re.search(
                    "all|broadcast", str(operation)
                ):
                    sizes.extend(
                        x.numel()
                        for x in tree_leaves(result)
                        if hasattr(x, "is_sparse")
                    )
                return result

        with Counting():
            optimizer.apply(grads, model.weights)
        count = sum(sizes)
    return float(count / model.count_params())


def replica_hashes(devices, model):
    copies = zip(*map(devices.copies, model.weights))
    return [
        hashlib.sha256(b"".join(x.tobytes() for x in own)).hexdigest()
        for own in copies
    ]


def fitted(devices, shard_state):
    """Through the trainer, with its own gradients and its own averages."""
    model = build("AdamW, everything", shard_state)
    devices.train(model, [(x, y[:, :3]) for x, y in distributed.batches()])
    with model.optimizer.averaged_weights():
        return updates(model)


def on_four(devices, folder):
    results = {"fitted": fitted(devices, True)}
    for scenario in SCENARIOS:
        model, resumed = build(scenario, True), build(scenario, True)
        train(model, range(4))
        if devices.rank == 0:  # This must not wait for the others.
            model.optimizer.summary()
        keras_optim.save_checkpoint(model, folder / f"{scenario} 4.weights.h5")
        resumed.load_weights(folder / f"{scenario} 1.weights.h5")
        for each in (model, resumed):
            train(each, range(4, STEPS))
        results[scenario] = {
            "updates": updates(model),
            "resumed": updates(resumed),
            "hashes": replica_hashes(devices, model),
            "share": share_of_state(model.optimizer),
            "traffic": traffic(model),
        }
    return results


def on_two(devices, folder):
    for scenario in SCENARIOS:
        model = build(scenario, True)
        model.load_weights(folder / f"{scenario} 4.weights.h5")
        train(model, [4])
        keras_optim.save_checkpoint(model, folder / f"{scenario} 2.weights.h5")
    return {}


def with_sharded_weights(devices, folder):
    results = {}
    for scenario in ("AdamW", "AdamW, everything", "AutoMuon", "16 bits"):
        model = build(scenario, shard_state=scenario != "AdamW")
        train(model, range(STEPS))
        results[scenario] = {
            "updates": updates(model),
            "traffic": traffic(model),
        }
    return results


def inspected(devices, folder):
    """What reads whole weights, which here no one process may hold."""
    model = build("AdamW", False)
    monitor = keras_optim.callbacks.OptimizerMonitor(per_layer=True)
    monitor.set_model(model)
    monitor.on_train_begin()
    monitor.on_epoch_begin(0)
    train(model, range(2))
    monitor.on_epoch_end(0)
    path = folder / f"{type(devices).__name__}.safetensors"
    keras_optim.save_weights(model, path, "float32")
    values = [w.value for w in model.weights]
    return {
        "is_spread": any(
            hasattr(x, "placements")
            or not getattr(x, "is_fully_replicated", True)
            and not x.is_fully_addressable
            for x in values
        ),
        "norms": [x.weight_norm for x in model.optimizer.diagnose()],
        "ratios": [x for (x,) in monitor.layers["update_ratio"].values()],
    }


def with_replaced_weights(devices, folder):
    """The average of sharded weights starts anew from the first weights."""
    model = build("AdamW, everything", False)
    start = normal([w.shape for w in model.weights], 0, 0.2)
    train(model, range(3, 9))
    model.set_weights(start)
    model.optimizer.finalize_variable_values(model.weights)
    return max(np.abs(x).max() for x in updates(model))


def fully_sharded(devices, folder):
    """FSDP2 around torch's own module, beside `torch.optim.AdamW`."""
    import torch
    from torch.distributed.fsdp import fully_shard

    def sharded_module():
        torch.manual_seed(0)
        return fully_shard(
            torch.nn.Sequential(torch.nn.Linear(40, 33), torch.nn.Linear(33, 3))
        )

    keras.distribution.set_distribution(None)
    modules = ours, theirs = sharded_module(), sharded_module()
    starts = [p.full_tensor().detach().clone() for p in ours.parameters()]
    model = keras.layers.TorchModuleWrapper(ours)
    optimizer = keras_optim.AdamW(0.01, 0.1, epsilon=1e-3, epsilon_mode="paper")
    peer = torch.optim.AdamW(
        theirs.parameters(), 0.01, eps=1e-3, weight_decay=0.1
    )
    for step in range(3):
        x = torch.tensor(normal([(4, 40)], 10 * step + devices.rank)[0])
        for module in modules:
            module.zero_grad()
            module(x).square().sum().backward()
        with mock.patch.object(
            type(model.weights[0].value), "full_tensor", only_numbers(model)
        ):
            optimizer.apply(
                [w.value.grad for w in model.weights], model.weights
            )
        peer.step()
    return {
        "share": share_of_state(optimizer),
        "updates": [
            [
                (p.full_tensor() - x).tolist()
                for p, x in zip(module.parameters(), starts)
            ]
            for module in modules
        ],
    }


def only_numbers(model):
    gather = type(model.weights[0].value).full_tensor

    def checked(tensor):
        assert tensor.numel() == 1
        return gather(tensor)

    return checked


def main(folder, stage, kind, rank, ports, local_devices):
    folder, results = pathlib.Path(folder), {}
    devices = distributed.start(kind, rank, ports, local_devices)
    for name in stage:
        with (
            devices.scope()
            if name != "fully_sharded"
            else contextlib.nullcontext()
        ):
            results |= {name: globals()[name](devices, folder)}
    (folder / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
