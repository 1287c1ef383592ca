"""Every number that AutoMuon goes by, with its reason or its source.

"The tuning tasks" are those of `benchmarks/quality/tuning_tasks.py`. A number
from there was chosen by the losses on those tasks.
"""

# The rate

UNIT_RATE = 1e-3
"""At this rate it takes the step sizes below. It is Adam's default, so rates,
schedules and search ranges for Adam carry over."""
LARGEST_RATE = 0.05
"""No run wants 50 times those steps, so a larger rate is a mistake."""

# Step sizes: the root mean square of a weight's step at the schedule's peak

HIDDEN = 0.057
"""Over the root of the fan-in. From the tuning tasks."""
HEAD = 0.12
"""Over the root of the fan-in. From the tuning tasks."""
HEAD_ON_TRAINED = 0.07
"""The same, for a new head on a pretrained body. From the MiniLM tasks."""
SMALLEST_FAN_IN = 32
"""A layer with fewer inputs would get steps nearly as large as its weights."""
TABLE = 0.018
"""From the tuning tasks with a table: MovieLens and the transformer."""
VECTOR = 0.02
"""For biases and scales. From the tuning tasks."""
LORA_B = 0.0035
"""LoRA's second factor, which starts at 0. From the LoRA task."""
TRAINED_MATRIX = 0.005
"""Times the matrix's own root mean square. From fine-tuning MiniLM."""
TRAINED_VECTOR = 0.001
"""For pretrained biases and scales. From fine-tuning MiniLM."""

# The schedule

WARMUP = 15.0
"""In updates, when the length is not known. From the tuning tasks."""
WARMUP_SHARE = 0.05
"""Of `total_steps`. It is the usual share, which the tuned AdamW gets too."""
PAST_THE_END = 0.02
"""The share of the peak after `total_steps`. It keeps a run that was planned
too short learning, without undoing the fall of its rate."""
PLATEAU = 700.0
"""A longer run takes steps that fall as one over the root of its length, as is
best for a convex loss. The threshold is from the tuning tasks."""
DECAY = 2.0
"""An update decays a fresh weight by this over the length, so weights settle at
the same norm in a run of any length. The factor is from the tuning tasks."""

# The average, when the length is not known

SHARE, SHARE_FROM, SHARE_POWER = 0.35, 30.0, 0.3
"""The iterate's share in the model's weights is `SHARE` up to the update
`SHARE_FROM`, and then falls with this power. From the tuning tasks."""

# Directions

MOMENTUM = 0.85
"""Muon's, when the length is known. From the tuning tasks."""
MOMENTUM_GAP, MOMENTUM_FROM, MOMENTUM_UNTIL = 4.0, 180.0, 500.0
"""Otherwise it is 1 - MOMENTUM_GAP / sqrt(t), with the update t held between
the other two. That is 0.7 to 0.82, and lower than above because the average
does some of momentum's work. From the tuning tasks."""
BETA_1, BETA_2 = 0.7, 0.98
"""Adam's, near what the searches for AdamW found on the tuning tasks."""
EPSILON = 1e-10
"""It is small enough that the steps ignore the scale of the loss."""

# The growth of a head, for targets that are not normalised

GROWTH, GROWTH_WITH_LENGTH = 0.4, 0.6
"""The share of its value by which an entry may step. Only a falling rate takes
the noise of the larger share away again. From the diamond prices."""
GROWTH_FROM = 125.0
"""In step sizes. Under normalised targets a head stays below that."""
STEEP_GRADIENT = 10.0
"""Only targets that are not normalised give a head gradients of this size."""

# Strips under `strip_width="auto"`

WIDEST_WHOLE = 512
"""A matrix whose shorter side is no longer stays whole, as that is cheap."""
STRIP_WIDTH, MOST_STRIPS = 64, 16
"""Wider ones get strips of this width, or this many if that makes them wider.
On a CPU that keeps the step of an MLP of width 1,024 near 3 times Adam's."""

# Finding pretrained weights

SAMPLED_SIDE = 256
"""So many rows and columns of a matrix are looked at, to bound the time."""
TRAINED_FROM = 8.0
"""The score, in standard deviations among random matrices, that shows training.
It is so high because one false alarm would slow a whole run down."""
TRAINED_NEXT_FROM = 4.0
"""Directly behind a trained layer, training is likely and this is enough."""
TELLING_SIDE = 32
"""A matrix with a shorter side has too few singular values to show training."""
