"""One optimizer step on fixed gradients, run as each backend's trainer does."""

import dataclasses
import importlib.util
import itertools
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from benchmarks import harness

BACKEND = keras.backend.backend()
TORCH_LEADERS = {
    "Muon": ("gram-newton-schulz", "gram_newton_schulz"),
    "AdamW": ("FlashOptim", "flashoptim"),
}

WORKLOADS = {
    "small": (1, 16),
    "wide": (2, 512),
    "deep": (24, 96),
    "large": (4, 768),
    "deep x10": (240, 96),
    "gpt2": (12, 768),
}
"""The number of transformer blocks, and their width."""


@dataclasses.dataclass
class Step:
    """A call returns once the device has finished, and `launch` at once."""

    launch: Callable[[], Any]
    scratch: Callable[[], int] | None = None

    def __call__(self) -> None:
        wait(self.launch())


def shapes(workload: str) -> list[tuple[int, int]]:
    if workload == "llama":
        attention = [(2048, 2048), (2048, 512)] * 2
        return (attention + [(2048, 8192)] * 2 + [(8192, 2048)]) * 4
    if workload in ("2,000 tiny", "100 tiny"):  # Two tensors of each shape.
        count = int(workload.split()[0].replace(",", "")) // 2
        return [(2 + i % 40, 2 + i // 40) for i in range(count)] * 2
    blocks, d = WORKLOADS[workload]
    return ([(d, d)] * 4 + [(d, 4 * d), (4 * d, d)]) * blocks


def tensors(shapes_: Sequence[tuple[int, ...]], seed: int) -> list[Any]:
    random = np.random.default_rng(seed)
    return [
        keras.ops.copy(0.02 * random.standard_normal(shape, "float32"))
        for shape in shapes_
    ]


def wait(result: Any = None) -> None:
    """Returns once the device has finished."""
    if BACKEND == "jax":
        import jax

        jax.block_until_ready(result)
    elif BACKEND == "tensorflow":
        import tensorflow as tf

        if tf.config.get_visible_devices("GPU"):
            tf.test.experimental.sync_devices()
    else:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()


def device_name() -> str:
    """The accelerator's name, or "CPU"."""
    if BACKEND == "jax":
        import jax

        return jax.devices()[0].device_kind.replace("cpu", "CPU")
    if BACKEND == "tensorflow":
        import tensorflow as tf

        for gpu in tf.config.get_visible_devices("GPU"):
            return tf.config.experimental.get_device_details(gpu)["device_name"]
        return "CPU"
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under XLA, where the backend's trainer uses that."""
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True, autograph=False)
    return function


def keras_step(
    optimizer: Any,
    weights: Sequence[Any],
    gradients: Sequence[Any],
    xla: bool = True,
    other_gradients: Sequence[Any] | None = None,
) -> Step:
    """Builds a Keras optimizer, ours or not, on variables of these values.

    On torch, every second step takes `other_gradients`, if there are any.
    """
    variables = [
        keras.Variable(w, name=f"matrix_{i}") for i, w in enumerate(weights)
    ]
    optimizer.build(variables)
    if BACKEND == "jax":
        state = (
            [v.value for v in variables],
            [v.value for v in optimizer.variables],
        )
        return _jax_step(
            lambda s, g: optimizer.stateless_apply(s[1], g, s[0]),
            state,
            gradients,
        )
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def function(g: Any) -> None:
            optimizer.apply(g, variables)

        apply = tf.function(function, jit_compile=xla, autograph=False)
        return Step(lambda: apply(gradients))
    import torch

    series = itertools.cycle([gradients, other_gradients or gradients])
    return Step(
        torch.no_grad()(lambda: optimizer.apply(next(series), variables))
    )


def native_step(
    name: str, weights: list[Any], gradients: Sequence[Any]
) -> Step | None:
    """The backend's own "Muon", "AdamW" or "Adagrad", if it has one.

    On torch, it may also be one of `TORCH_LEADERS`.
    """
    if BACKEND == "torch":
        import torch

        parameters = [torch.nn.Parameter(weight) for weight in weights]
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
        return Step(_torch_optimizer(name, parameters).step)
    if (
        BACKEND != "jax"
        or name == "Adagrad"
        or not importlib.util.find_spec("optax")
    ):
        return None
    import optax

    make = optax.contrib.muon if name == "Muon" else optax.adamw
    rule = make(1e-3, weight_decay=0.004)

    def function(state: Any, g: Any) -> Any:
        updates, moments = rule.update(g, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    return _jax_step(function, (weights, rule.init(weights)), gradients)


def _torch_optimizer(name: str, parameters: list[Any]) -> Any:
    import torch

    if name == "FlashOptim":
        import flashoptim

        return flashoptim.FlashAdamW(parameters, master_weight_bits=None)
    if name == "gram-newton-schulz":
        import gram_newton_schulz

        return gram_newton_schulz.Muon(
            parameters,
            ns_use_kernels=True,
            gram_newton_schulz_restart_iterations=[2],
        )
    options = {"fused": True} if name == "AdamW" else {}
    return getattr(torch.optim, name)(parameters, lr=1e-3, **options)


def peer_gradients(rows: Any, count: int) -> tuple[Any, Any]:
    """`SparseRows` in the best form that Keras takes, and that torch does."""
    shape = (count, rows.values.shape[1])
    if BACKEND == "jax":
        return keras.ops.zeros(shape).at[rows.indices].add(rows.values), None
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(
            rows.values, rows.indices, tf.constant(shape)
        ), None
    import torch

    gradient = torch.sparse_coo_tensor(rows.indices[None], rows.values, shape)
    return gradient.to_dense(), gradient


def reserved_bytes() -> int:
    """What torch holds on a GPU, once it has given back what it can."""
    if BACKEND != "torch":
        return 0
    import torch

    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def scratch_bytes(step: Step) -> int:
    """How far one warm step lifts memory above its level at rest."""
    step()
    step()
    if device_name() == "CPU":
        harness.reset_host_peak()
        rest = harness.host_bytes("VmRSS")
        step()
        return harness.host_bytes("VmHWM") - rest
    if step.scratch:  # JAX cannot reset its peak, but XLA tells its needs.
        return step.scratch()
    if BACKEND == "tensorflow":
        import tensorflow as tf

        tf.config.experimental.reset_memory_stats("GPU:0")
        step()
        info = tf.config.experimental.get_memory_info("GPU:0")
        return info["peak"] - info["current"]
    import torch

    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _jax_step(function: Callable[..., Any], state: Any, gradients: Any) -> Step:
    import jax

    jitted = jax.jit(function, donate_argnums=0)

    def launch() -> Any:
        nonlocal state
        state = jitted(state, gradients)
        return state

    def scratch() -> int:
        compiled = jitted.lower(state, gradients).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    return Step(launch, scratch)
