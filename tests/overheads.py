"""Importing this drops costs of a test process that protect nothing.

It has to come before Keras. `integration_tests/package` does without it.
"""

import gc
import os
import sys

# The frameworks make millions of objects, and few of those are garbage.
gc.set_threshold(200_000)
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# JAX would write the Python stack into every operation that it lowers.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

if os.environ["KERAS_BACKEND"] == "tensorflow":
    import functools

    from tensorflow.python.util import tf_stack

    # So would TensorFlow. Its errors still have the traceback of their call.
    tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)
else:
    # Keras would import it, for seconds, only because it is installed.
    sys.modules.setdefault("tensorflow", None)
