"""Names for the private attributes of Keras that the package relies on."""

import contextlib
import operator
import sys
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.utils import tracking

from keras_optim._types import Shape
from keras_optim._types import Variable

storage_of: Callable[[Variable], Any] = operator.attrgetter("_value")
"""The backend's tensor behind a variable, whatever scope is open."""


class KerasOptimizer(keras.optimizers.Optimizer):
    """Names for the private state that Keras's other classes rely on."""

    def __init__(self, name: str | None) -> None:
        # A callable keeps Keras from making the rate variable in `floatx`,
        # which may be a 16-bit type.
        super().__init__(learning_rate=float, name=name)

    def _keep(self, **attributes: Any) -> None:
        """Sets attributes that neither Keras nor TensorFlow may track."""
        self.__dict__.update(attributes)

    def _key_of(self, variable: Variable) -> Any:
        return self._var_key(variable)

    def _call_counter(self) -> Variable:
        """The variable that counts unskipped calls. Schedules read it."""
        return self._iterations

    def _own(self, variable: Variable) -> None:
        """Makes `variable` one of `self.variables`."""
        if not any(variable is v for v in self._variables):
            self._track_variable(variable)

    def _disown(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            self._tracker.untrack(variable)
        # TensorFlow refuses to checkpoint a list that has lost items.
        is_variable, kept = self._tracker.config["variables"]
        with tracking.DotNotTrackScope():
            self._variables = list(kept)
        self._tracker.config["variables"] = is_variable, self._variables

    def _track_variable(self, variable: Variable) -> None:
        # A `tf.train.Checkpoint` that has been read restores a variable as soon
        # as it is tracked, so the variable has to be ready before.
        self._prepare_variable(variable)
        super()._track_variable(variable)

    def _prepare_variable(self, variable: Variable) -> None:
        raise NotImplementedError

    def _publish_rate(self, source: Any) -> None:
        self._keep(_learning_rate=source)

    def _mark_built(self, weights: Sequence[Variable]) -> None:
        indices = {self._var_key(w): i for i, w in enumerate(weights)}
        self._keep(
            _trainable_variables=list(weights),
            _trainable_variables_indices=indices,
        )
        self.built = True

    def _positions_of(self, weights: Sequence[Variable]) -> list[int | None]:
        """Where each weight stood in the list that `build` got."""
        indices = self._trainable_variables_indices
        return [indices.get(self._var_key(w)) for w in weights]

    def _averages_to_swap(self) -> list[Variable]:
        raise NotImplementedError

    @property
    def _model_variables_moving_average(self) -> list[Variable]:
        # `SwapEMAWeights` reads this, and takes its absence for use_ema=False.
        if not self.use_ema:
            raise AttributeError("The optimizer has `use_ema=False`.")
        return self._averages_to_swap()


def in_stateless_scope() -> bool:
    return global_state.get_global_attribute("stateless_scope") is not None


def in_forward_pass() -> bool:
    """Whether a layer is being called, directly or by `stateless_call`."""
    context = global_state.get_global_attribute("current_call_ctx")
    return context is not None or in_stateless_scope()


def layout_like(weight: Variable, shape: Shape) -> Any:
    """The layout for state of `shape` that belongs to `weight`.

    Leading axes that the state shares with the weight are sharded as the
    weight's are. The rest is replicated explicitly, or else a layout map
    could match the state by its name.
    """
    layout = getattr(weight, "_layout", None)
    if shape == tuple(weight.shape):
        return layout
    distribution = keras.distribution.distribution()
    if layout is None or distribution is None:
        return None
    sharded = axes_of(layout)
    axes: list[Any] = [None] * len(shape)
    for i, (ours, theirs, axis) in enumerate(zip(shape, weight.shape, sharded)):
        if ours != theirs:
            break
        axes[i] = axis
    return keras.distribution.TensorLayout(axes, distribution.device_mesh)


def axes_of(layout: Any) -> tuple[Any, ...]:
    """The mesh axes of Keras's layout or of JAX's, for its leading axes."""
    return tuple(getattr(layout, "axes", None) or getattr(layout, "spec", ()))


def set_storage(variable: Variable, tensor: Any) -> None:
    variable._value = tensor


def is_initialised(layer: keras.Layer) -> bool:
    """False for a layer whose constructor has not yet called Keras's."""
    return "_layers" in vars(layer)


def sublayers_of(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that `layer` holds directly."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def layers_of(root: keras.Layer) -> list[keras.Layer]:
    """`root` and every layer inside it."""
    return list(root._flatten_layers())


def own_weights(layer: keras.Layer) -> list[Variable]:
    """The weights of `layer` without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def statistics_of(layer: keras.Layer) -> list[Variable]:
    """The layer's own weights that were created as not trainable."""
    return list(layer._non_trainable_variables)


def producer_of(tensor: Any) -> Any:
    """The call that made a symbolic tensor, or None for an input.

    The call has `operation`, `input_tensors` and `outputs`.
    """
    history = getattr(tensor, "_keras_history", None)
    if history is None or history.operation is None:
        return None
    node = history.operation._inbound_nodes[history.node_index]
    return None if node.is_input else node


def arguments_of(call: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return call.arguments.args, call.arguments.kwargs


def graph_outputs(layer: keras.Layer) -> list[Any] | None:
    """The symbolic outputs of a functional or sequential model, else None."""
    graph = getattr(layer, "_functional", None) or layer
    return list(graph.outputs) if isinstance(graph, keras.Function) else None


@contextlib.contextmanager
def leaving_no_trace(root: keras.Layer) -> Iterator[None]:
    """Undoes what symbolic calls inside the block record on the layers."""
    names = ("_inbound_nodes", "_outbound_nodes", "_losses")
    records = [getattr(x, name) for x in layers_of(root) for name in names]
    lengths = [len(record) for record in records]
    attributes = [(x, dict(vars(x))) for x in layers_of(root) if x.built]
    try:
        with keras.StatelessScope(initialize_variables=False):
            yield
    finally:
        for record, length in zip(records, lengths):
            while len(record) > length:
                record.pop()
        for layer, before in attributes:
            vars(layer).clear()
            vars(layer).update(before)


def unwrapped(optimizer: Any) -> list[Any]:
    """The optimizer, and every optimizer inside it if it is a wrapper."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        return []
    inner = getattr(optimizer, "inner_optimizer", None)
    inside = getattr(optimizer, "optimizers", [inner])
    return [optimizer, *(x for each in inside for x in unwrapped(each))]


def query_and_key(layer: keras.Layer) -> tuple[keras.Layer, keras.Layer]:
    """The projections of an attention layer."""
    return layer._query_dense, layer._key_dense


def update_metrics(model: keras.Model, *arguments: Any) -> tuple[Any, Any]:
    """The end of JAX's `train_step`: the logs, and the metrics' variables."""
    return model._update_metrics_variables(*arguments)


def table_of(layer: keras.Layer) -> Variable | None:
    """The table of an `Embedding`, or None if the layer is not built."""
    return getattr(layer, "_embeddings", None)


def shadow(target: Any, name: str, value: Any) -> None:
    """Sets an attribute that neither Keras nor a backend tracks or saves."""
    vars(target)[name] = value


def precision(dtype: str) -> contextlib.AbstractContextManager[None]:
    """A block in which `keras.ops` does not narrow results of that type."""
    return keeping_float64() if dtype == "float64" else contextlib.nullcontext()


@contextlib.contextmanager
def keeping_float64() -> Iterator[None]:
    """Stops `keras.ops` from narrowing float64 results inside the block."""
    config: Any = sys.modules[keras.config.floatx.__module__]
    if getattr(config, "_X64_MODE", None) != "off":
        yield
        return
    # The public setter would also switch JAX's own flags for good.
    config._X64_MODE = "explicit_x64"
    try:
        yield
    finally:
        config._X64_MODE = "off"
