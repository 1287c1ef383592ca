"""What a training step costs on a GPU, worked out on a machine without one."""

import os
import sys

if os.environ.get("KERAS_BACKEND") in ("jax", "torch"):
    # Keras would spend seconds on importing TensorFlow, in every process.
    sys.modules.setdefault("tensorflow", None)  # type: ignore[arg-type]
