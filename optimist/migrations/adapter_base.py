"""fc39351 converted some Hugging Face models differently. Its adapters fit only the weights that it made."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from args import UsageError
from optimist.model.loading.state_dict import LazyStateDict
from optimist.model.native.config import saved_fields


def readings(
    adapter: Path, today: Callable[[], LazyStateDict], with_fields: Callable[[dict[str, Any]], LazyStateDict]
) -> Iterator[LazyStateDict]:
    """Each form of its base that a native adapter may have been trained on. Its fingerprint tells which.

    Args:
        today: Converts the base.
        with_fields: Converts it to the native model with those fields.
    """
    fields = saved_fields(adapter)
    if "label" in fields:  # only later conversions set one
        yield today()
        return
    with suppress(UsageError):
        weights = today()
        yield weights
        embedding = "transformer.wte.weight"  # it overwrote a head that was flagged as tied
        yield dataclasses.replace(weights, read=lambda key: weights.read(embedding if key == "lm_head.weight" else key))
    yield with_fields(fields)
