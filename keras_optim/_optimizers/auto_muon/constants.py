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
DEEP_FROM, DEPTH_POWER = 12, 0.2
"""A model with N hidden matrices, where N < `DEEP_FROM`, multiplies their steps
by `(DEEP_FROM / N) ** DEPTH_POWER`. Larger steps add noise that only a falling
rate removes, so this needs `total_steps`. Dense layers that see one row per
example gained nothing, and are left out. From the small CNNs and the GRU."""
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

# The brake, when the length is not known

RECENT, USUAL = 10.0, 1000.0
"""The updates over which the gradient's recent and usual norms are averaged.
They are the spans of Adam's two moments, whose ratio slows Adam down alike."""
BRAKE_FROM, BRAKE_POWER = 0.6, 3.0
"""The brake acts once the recent norm is below this share of the usual one, and
then with this power. Acting earlier would help more on the table of staff who
leave, but slowed the autoencoder, whose gradient falls because it learns."""
LEAST_BRAKE = 0.05
"""The steps keep this share, so a run goes on learning after its loss has been
scaled down. On the small tables a lower share changed nothing."""
LARGEST_SPIKE = 10.0
"""A norm counts as at most this many times the recent one. One outlier would
otherwise raise the usual norm, and slow the run down for long."""

# Directions

MOMENTUM = 0.85
"""Muon's, when the length is known. From the tuning tasks."""
MOMENTUM_GAP, MOMENTUM_FROM, MOMENTUM_UNTIL = 4.0, 180.0, 500.0
"""Otherwise it is 1 - MOMENTUM_GAP / sqrt(t), with the update t held between
the other two. That is 0.7 to 0.82, and lower than above because the average
does some of momentum's work. From the tuning tasks."""
INPUT_POWER, INPUT_DAMPING = 0.25, 0.03
"""An input's steps go with this inverse power of its momentum's mean square,
relative to all inputs' and plus the damping. So inputs that are never active
get a bounded share. From the diamond prices, whose features are as measured."""
BETA_1, BETA_2 = 0.7, 0.98
"""Adam's, near what the searches for AdamW found on the tuning tasks."""
CAUTION = 0.9
"""With `total_steps`, an entry of Adam's direction grows by up to this share
where the gradient agrees with it, and shrinks so where it does not. The LSTM
needs that for the larger steps of a shallow model. From the tuning tasks."""
EPSILON = 1e-10
"""It is small enough that the steps ignore the scale of the loss."""

# The growth of a head, for targets that are not normalised

GROWTH = 0.4
"""The share of its value by which an entry may step. From the diamonds."""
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
