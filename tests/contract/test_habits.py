"""What people do with Keras's optimizers works here, or says why not."""

import signal

import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import Adam
from tests.cases import CASES
from tests.cases import make
from tests.cases import swept
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state

SCHEDULE = keras.optimizers.schedules.CosineDecay(0.5, 10)


def test_a_subclass_with_update_step_is_refused():
    class Mine(Adam):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, gradient)

    with pytest.raises(TypeError, match="update_step.*keras_optim.rules"):
        Mine()


class Summing(Adam):
    """State of its own, and `apply` with Keras's signature."""

    def build(self, variables):
        super().build(variables)
        self.total = self.add_variable_from_reference(variables[0], "total")

    def apply(self, grads, trainable_variables=None):
        self.assign_add(self.total, grads[0])
        super().apply(grads, trainable_variables)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_subclass_s_state_is_saved(is_built):
    first = Run(Summing(), [np.zeros(2)]).steps([[[1, 2]]] * 3)
    second = Summing()
    if is_built:
        Run(second, first.weights)
    second.load_own_variables(saved_state(first.optimizer))
    if not is_built:
        Run(second, first.weights)
    assert array(second.total).tolist() == [3, 6]


@pytest.mark.backend("jax", "torch")
def test_stateless_apply_goes_through_an_overridden_apply():
    run = Run(Summing(0.1), [np.ones(2)])
    (weight,), state = run.optimizer.stateless_apply(
        [v.value for v in run.optimizer.variables],
        [run.tensor([1, 2])],
        [v.value for v in run.variables],
    )
    assert array(weight) == pytest.approx(0.9, 1e-5)
    assert array(state[-4]).tolist() == [1, 2]


def zero_all(optimizer):
    for variable in optimizer.variables:
        if variable.name != "learning_rate":
            variable.assign(0 * array(variable))


def zero_moments(optimizer):
    for variable in optimizer.variables:
        if variable.name in ("iteration", "w0_momentum", "w0_velocity"):
            variable.assign(0 * array(variable))


def set_zeros(optimizer):
    values = [0 * array(variable) for variable in optimizer.variables]
    optimizer.set_weights([values[0], np.float32(0.1), *values[2:]])


@pytest.mark.parametrize("step", [Run.step, Run.compiled_step])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Adam, {"clipnorm": 5.0}),
        (Adam, {"use_global_beta_pow": False}),
        (SGD, {"momentum": 0.9}),
    ],
)
def test_a_reset_starts_the_run_anew(cls, options, step):
    """One run takes each kind of reset in turn, so its step compiles once."""
    run = Run(cls(0.1, **options), [np.ones(1)])
    fresh = Run(cls(0.1, name=run.optimizer.name, **options), [np.ones(1)])
    config = fresh.optimizer.get_config()
    truth = fresh.steps([[[1.0]], [[-2.0]]]).updates
    for reset in (zero_all, zero_moments, set_zeros, cls.reset_state):
        for _ in range(3):
            step(run, [[3.0]])
        reset(run.optimizer)
        run.variables[0].assign([1.0])
        weight = step(run, [[1.0]]).weights[0]
        assert weight == pytest.approx(0.9, 1e-5), reset.__name__
        assert run.optimizer.get_config() == config, reset.__name__
        assert_close(step(run, [[-2.0]]).updates, truth)


@pytest.mark.parametrize("name", swept())
def test_every_rule_takes_a_reset(name):
    shapes = CASES[name].shapes[:1]
    series = gradient_series(shapes, 3)
    is_summing = "initial_accumulator_value" in make(name).get_config()
    options = {"initial_accumulator_value": 0} if is_summing else {}
    run = Run(make(name, use_ema=True, **options), normal(shapes, 0))
    first = run.steps(series).updates
    for reset in (zero_all, lambda x: x.reset_state()):
        reset(run.optimizer)
        run.variables[0].assign(run.start[0])
        assert_same(run.steps(series).updates, first)


def test_a_constraint_may_come_after_build():
    run = Run(SGD(1), [np.ones(2)]).step([[0, 2]])
    run.variables[0].constraint = keras.constraints.NonNeg()
    assert run.step([[2, -3]]).weights[0].tolist() == [0, 2]
    run.variables[0].constraint = None
    assert run.step([[1, 1]]).weights[0].tolist() == [-1, 1]


def test_a_schedule_and_clipping_may_come_after_eager_steps():
    run = Run(SGD(1.0), [np.zeros(2)]).step([[0, 0]])
    run.optimizer.learning_rate = SCHEDULE
    run.optimizer.global_clipnorm = 1.0
    rates = [float(array(SCHEDULE(t))) for t in (1, 2)]
    assert_close(run.step([[3, 4]]).updates, [-rates[0] * np.array([0.6, 0.8])])
    run.optimizer.global_clipnorm, run.start = None, run.weights
    assert_close(run.step([[3, 4]]).updates, [-rates[1] * np.array([3, 4])])


@pytest.mark.backend("jax", "tensorflow")
def test_what_a_compiled_step_would_miss_is_reported():
    run = Run(SGD(1.0), [np.zeros(2)]).compiled_step([[1, 1]])
    for name, value in (("learning_rate", SCHEDULE), ("clipnorm", 1.0)):
        with pytest.raises(ValueError, match="has been compiled"):
            setattr(run.optimizer, name, value)
    run.variables[0].constraint = keras.constraints.NonNeg()
    with pytest.warns(UserWarning, match="constraint of 'w0'"):
        run.optimizer.finalize_variable_values(run.variables)


@pytest.mark.parametrize("step", [Run.step, Run.compiled_step])
def test_a_step_inside_averaged_weights_raises(step):
    run = Run(SGD(1.0, use_ema=True), [np.zeros(2)])
    step(run, [[1, 1]])
    with pytest.raises(RuntimeError, match="inside `averaged_weights"):
        with run.optimizer.averaged_weights():
            step(run, [[1, 1]])
    assert step(run, [[1, 1]]).weights[0].tolist() == [-2, -2]


@pytest.mark.backend("torch", "tensorflow")
def test_an_interrupt_lets_the_step_finish(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupting(weight):
        if run is not None:
            signal.raise_signal(signal.SIGINT)
        return weight

    run = None
    run = Run(SGD(1), [np.zeros(2)] * 3, constraint=interrupting)
    with pytest.raises(KeyboardInterrupt):
        run.step([np.ones(2)] * 3)
    assert np.equal(run.weights, -1).all()
    assert array(run.optimizer.iterations) == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
