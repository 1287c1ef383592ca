"""The options that shape the step, fixed at build."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """The optimizer's arguments of these names. `clip` names the one in use."""

    weight_decay_mode: str
    clip: Literal["clipnorm", "clipvalue", "global_clipnorm", None]
    skip_nonfinite: bool
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    use_ema: bool
    ema_update_frequency: int
    ema_overwrite_frequency: int | None
    ema_start_step: int
    shard_state: bool

    @property
    def accumulates(self) -> bool:
        return self.gradient_accumulation_steps is not None

    @property
    def clips_by_norm(self) -> bool:
        return self.clip in ("clipnorm", "global_clipnorm")

    @property
    def couples_decay(self) -> bool:
        """Whether the decay goes into the gradient."""
        return self.weight_decay_mode in ("decay_then_clip", "clip_then_decay")
