import numpy as np

from keras_optim import SOAP
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series


def test_rounding_does_not_choose_the_basis_of_a_singular_factor():
    """SOAP ignores the gradients' scale, which changes how they round."""
    shapes = [(32, 128)]
    first, second = (
        Run(SOAP(epsilon=0), [np.zeros(shapes[0])])
        .steps(gradient_series(shapes, 13, scale))
        .updates
        for scale in (1.0, 3.7)
    )
    assert_close(first, second)
