"""A kernel runs one pass on some weights. These are the plain ones."""

from collections.abc import Callable
from collections.abc import Sequence

from keras import ops

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._step import sparse
from keras_optim._step.measure import MEASURED
from keras_optim._step.measure import NORMS
from keras_optim._step.measure import Measure
from keras_optim._step.measure import MeasureSums
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Tensor

Function = Callable[[State, Gradient, Scalars], State]


class Kernel:
    """A pass, bound once to weights that share their scalars.

    Attributes:
        label: How it runs, for `summary()`.
        reads_gradients: Whether it takes the gradients as tensors. If not, it
            needs none, or it finds them by their addresses.
        is_replayable: Whether a CUDA graph may hold it. That rules out
            collectives, and the user's code.
        measure: A kernel for the gradients' norms that also does the first part
            of this one's work. The step runs it if nothing changes the
            gradients in between.
    """

    label = ""
    measure: "Kernel | None" = None

    def __init__(self, pass_: Pass, parameters: Sequence[Parameter]) -> None:
        self.pass_, self.parameters = pass_.of(parameters[0]), parameters
        self.reads_gradients = pass_.takes_gradient
        self.is_replayable = not self.pass_.calls_user_code

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        """Writes to `store`, and returns the results that are not stored."""
        raise NotImplementedError


class PassKernel(Kernel):
    """Runs a pass on one weight. Subclasses run it on several.

    With several weights, the tensors in `given` and the results that are not
    stored hold all of those weights along their first axis.
    """

    def __init__(self, pass_: Pass, parameters: Sequence[Parameter]) -> None:
        super().__init__(pass_, parameters)
        self.function: Function = self.pass_

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        (parameter,) = self.parameters
        gradient = self.gradient_of(store, gradients, parameter)
        rows = gradient.rows
        variables = {key: parameter.variable(key) for key in self.pass_.keys}
        stored = {
            key: store.read_rows(variable, rows)
            if rows is not None and len(variable.shape)
            else store.read(variable)
            for key, variable in variables.items()
        }
        new = self.function(stored | (given or {}), gradient, scalars)
        new = dict(store.unshared(new, stored))
        for key, variable in variables.items():
            if key in new and rows is not None and len(variable.shape):
                agreed = sparse.agree_on_padding(new.pop(key), gradient.touched)
                store.write_rows(variable, rows, agreed)
            elif key in new:
                store.write(variable, new.pop(key))
        return new

    def gradient_of(
        self, store: Store, gradients: Gradients, parameter: Parameter
    ) -> Gradient:
        if not self.pass_.takes_gradient:
            return Gradient()
        gradient = gradients[parameter.index]
        return gradient._replace(values=store.whole(gradient.values))


class NormKernel(Kernel):
    """Runs a `Measure`, and returns the norm for each weight under `NORMS`.

    Args:
        pass_: The `Measure`.
        parameters: The weights.
        norms: Gives the norm of each of some tensors, as a vector.
    """

    def __init__(
        self,
        pass_: Pass,
        parameters: Sequence[Parameter],
        norms: Callable[[Store, Sequence[Tensor]], Tensor],
    ) -> None:
        super().__init__(pass_, parameters)
        self.norms = norms
        is_raw = type(pass_) is Measure
        self.kernels = [
            PassKernel(pass_, [p]) for p in parameters if not is_raw
        ]

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        if not self.kernels:
            values = [gradients[p.index].values for p in self.parameters]
            return {NORMS: self.norms(store, values)}
        tensors = (k(store, gradients, scalars)[MEASURED] for k in self.kernels)
        if isinstance(self.pass_, MeasureSums) and not store.is_sharded:
            return {NORMS: self.norms(store, list(tensors))}
        # Each of these tensors is a temporary of a weight's size, so they are
        # measured one at a time to bound the memory.
        each = [self.norms(store, [x]) for x in tensors]
        return {NORMS: ops.concatenate(each)}
