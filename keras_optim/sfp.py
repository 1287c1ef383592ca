"""gemma.cpp's 8-bit switching floating point format, in `keras.ops`.

Example:

>>> codes, scale = sfp.encode([0.5, -1.0, 3.75])
>>> values = sfp.decode(codes, scale)
"""

from keras_optim._compression.codec import decode
from keras_optim._compression.codec import encode

__all__ = ["decode", "encode"]
