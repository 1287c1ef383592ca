"""The version of today's saved format."""

from typing import Any

FORMAT_VERSION = 4


def check_version(version: Any) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            "This optimizer was saved by a newer keras_optim: this one reads "
            f"format versions up to {FORMAT_VERSION}. Upgrade it, or pass "
            "`compile=False` to load the model alone. Received: "
            f"format_version={version!r}"
        )
