"""Every method of Keras, or of a user's object, that the package replaces.

Each function gives its reason. `docs/boundary.md` lists them for users.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from collections.abc import Iterator
from typing import Any

import keras

from keras_optim._compat.internals import shadow
from keras_optim._tensors import where
from keras_optim._types import Variable

# Patches of Keras's classes, which last for the process.


def patch_compile(function: Callable[..., None]) -> None:
    """Makes `Model.compile` `function(model, optimizer, compile)`.

    `compile()` runs Keras's own method with the user's arguments. Keras tells
    an optimizer nothing of the model that it is compiled into.
    """
    # `load_model` skips compiling if a class overrides the trainer's method, so
    # it is the trainer's own that has to be replaced.
    trainer: Any = next(x for x in keras.Model.__mro__ if "compile" in vars(x))
    plain = trainer.compile

    @functools.wraps(plain)
    def compile(self: keras.Model, *args: Any, **kwargs: Any) -> None:
        optimizer = args[0] if args else kwargs.get("optimizer")
        function(self, optimizer, lambda: plain(self, *args, **kwargs))

    trainer.compile = compile


def patch_training_start(function: Callable[[keras.Model], None]) -> None:
    """Has `Model.make_train_function` call `function(model)` first.

    Every `fit` and `train_on_batch` starts with that method, even if the step
    has been compiled already and will never call the optimizer's Python again.
    """
    plain = keras.Model.make_train_function

    @functools.wraps(plain)
    def make_train_function(self: keras.Model, force: bool = False) -> Any:
        function(self)
        return plain(self, force)

    keras.Model.make_train_function = make_train_function


def patch_wrapper_loading(function: Callable[..., None]) -> None:
    """Has Keras's wrappers load through `function(wrapper, store, load)`.

    `compile` adds a wrapper by itself, and it loads all variables by position
    without asking the optimizer inside. `load` is Keras's own method.
    """
    for name in ("LossScaleOptimizer", "MultiOptimizer"):
        if wrapper := getattr(keras.optimizers, name, None):
            wrapper.load_own_variables = functools.partialmethod(
                function, load=wrapper.load_own_variables
            )


def patch_state_trees(function: Callable[..., None]) -> None:
    """Makes `Model.set_state_tree` `function(model, saved, assign)`.

    That method loads Orbax checkpoints, and assigns by path without asking the
    optimizer. `saved` has the tree's optimizer variables by path, and
    `assign()` runs Keras's own method.
    """
    plain = keras.Model.set_state_tree

    @functools.wraps(plain)
    def set_state_tree(self: keras.Model, state_tree: Any) -> None:
        saved = self._flatten_nested_dict(
            state_tree.get("optimizer_variables", {})
        )
        function(self, saved, lambda: plain(self, state_tree))

    keras.Model.set_state_tree = set_state_tree


def patch_multi_set_weights(function: Callable[..., None]) -> None:
    """Makes `MultiOptimizer.set_weights` `function(multi, weights, assign)`.

    Keras's own method, `assign`, cuts the list by the inner optimizers' present
    counts of variables, and a list of an older format is shorter.
    """
    if multi := getattr(keras.optimizers, "MultiOptimizer", None):
        multi.set_weights = functools.partialmethod(
            function, assign=multi.set_weights
        )


@functools.cache
def patch_embedding_call(lookup: Callable[[keras.Layer, Any], Any]) -> None:
    """Has `Embedding.call` return `lookup(layer, inputs)`, unless that is None.

    Subclasses reach the lookup through `super()`, so a patch of one layer would
    miss it. Only `use_sparse_gradients` asks for this.
    """
    plain = keras.layers.Embedding.call

    @functools.wraps(plain)
    def call(self: keras.Layer, inputs: Any) -> Any:
        rows = lookup(self, inputs)
        return plain(self, inputs) if rows is None else rows

    keras.layers.Embedding.call = call


# Patches of one object, or for one block.


def patch_train_function(model: keras.Model, make: Callable[..., Any]) -> None:
    """Replaces the model's `make_train_function`.

    It is the only call that comes after `compile` and before a step is traced,
    which is when sparse lookups have to be set up.
    """
    shadow(model, "make_train_function", make)


def patch_assign(variable: Variable, assign: Callable[[Any], Any]) -> None:
    """Replaces the `assign` of one of batch normalisation's statistics.

    It is the only point that the layer's write passes on every backend, in
    `fit` and in any other loop.
    """
    shadow(variable, "assign", assign)


def is_assign_patched(variable: Variable) -> bool:
    return "assign" in vars(variable)


def unpatch_assign(variable: Variable) -> None:
    variable.__dict__.pop("assign", None)


@contextlib.contextmanager
def replacing(target: Any, name: str, value: Any) -> Iterator[None]:
    """Shadows a method of one object, unseen by Keras's tracking.

    JAX's sparse lookups replace `train_step` in this way, because Keras's own
    takes the gradient of whole tables.
    """
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def watching_attention(
    layer: keras.Layer, adjust: Callable[[Any, int], tuple[Any, Any]]
) -> contextlib.AbstractContextManager[None]:
    """Calls `adjust(logits, head_axis)` whenever an attention layer runs.

    Masked logits are -inf. It returns a factor for each head's query and key.
    The layer has no hook for its logits, so its method is replaced meanwhile.
    """
    attend = layer._compute_attention
    is_grouped = isinstance(layer, keras.layers.GroupQueryAttention)

    def adjusted(
        query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given = inspect.signature(attend).bind(
            query, key, value, *args, **kwargs
        )
        pair = [keras.ops.cast(x, "float32") for x in (query, key)]
        logits = keras.ops.einsum(
            layer._dot_product_equation, *pair[:: 1 if is_grouped else -1]
        ) / math.sqrt(query.shape[-1])
        head_axis = -3 if is_grouped else -1 - 2 * len(layer._attention_axes)
        masks = [given.arguments.get("attention_mask")]
        if given.arguments.get("use_causal_mask"):
            masks.append(layer._compute_causal_mask(query, value))
        for mask in (x for x in masks if x is not None):
            while len(mask.shape) < len(logits.shape):
                mask = keras.ops.expand_dims(mask, head_axis)
            logits = where(keras.ops.cast(mask, "bool"), logits, -math.inf)
        scaled = [
            keras.ops.cast(x * factor[:, None], query.dtype)
            for x, factor in zip(pair, adjust(logits, head_axis))
        ]
        return attend(*scaled, value, *args, **kwargs)

    return replacing(layer, "_compute_attention", adjusted)
