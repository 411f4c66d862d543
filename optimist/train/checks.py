"""Checks of the model, objective and callbacks that a user passes in, for mistakes that would otherwise go unseen."""

from collections.abc import Iterable

from torch import nn

from args import RunArgs, UsageError
from optimist.callbacks.base import Callback
from optimist.causal_lm import CausalLM
from optimist.distributed.stages import check_stages
from optimist.errors import RankError
from optimist.interfaces import Batch, Objective
from optimist.model.custom import check_model
from optimist.model.native.catalog import DEFAULT_MODEL
from optimist.model.spec import ModelSpec
from optimist.utils import console
from optimist.utils.text import did_you_mean

_TRAINERS_STATE_KEYS = ("optimizer", "loss_scale", "objective", "strategy", "rounds")


def check_own_model(args: RunArgs, model: CausalLM) -> int:
    """For a model that the caller built. Returns the length of the samples."""
    check_model(model)
    if args.model_factory:
        raise UsageError("the run was given both a model and model_factory. Keep one.")
    if args.starting_weights() or args.lora.r:
        raise UsageError("a model of your own brings its weights. Unset the checkpoint to start from, and lora.r.")
    if args.model_config or args.model_name not in (None, DEFAULT_MODEL) or args.train.tie_embeddings is not None:
        console.warn("model_name, model_config and train.tie_embeddings have no effect: the run was given a model.")
    length = args.train.max_seq_length or model.max_seq_length
    if length > model.max_seq_length:
        raise UsageError(f"train.max_seq_length is {length}, beyond the model's context of {model.max_seq_length}.")
    return length


def check_pipeline(args: RunArgs, spec: ModelSpec) -> None:
    if args.pipeline_parallel > 1:
        check_stages(spec.pipeline_blocks(), args.pipeline_parallel, args.pipeline_schedule)


def check_objective(objective: Objective, model: CausalLM) -> None:
    if not isinstance(objective, Objective):
        raise UsageError(f"{objective!r} must be an instance of a subclass of optimist.Objective.")
    own = objective.parameters() if isinstance(objective, nn.Module) else vars(objective).values()
    if {value for value in own if isinstance(value, nn.Parameter) and value.requires_grad} - set(model.parameters()):
        raise UsageError(
            f"{type(objective).__name__}'s own parameters would not be trained. Make them part of the model, or call "
            "requires_grad_(False) on them if they are to stay as they are."
        )


def validate_callbacks(given: Iterable[Callback]) -> list[Callback]:
    if not isinstance(given, Iterable):
        raise UsageError(f"callbacks must be a list, not a {type(given).__name__}.")
    callbacks = list(given)
    hooks = dir(Callback)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"{callback!r} must be an instance of a subclass of optimist.Callback.")
        if callback.state_key in _TRAINERS_STATE_KEYS or "/" in callback.state_key:
            raise UsageError(f"a callback's state_key cannot be {callback.state_key!r}. Choose another, without a /.")
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in hooks:
                raise UsageError(
                    f"{type(callback).__name__}.{name} is not a hook.{did_you_mean(name, hooks)} It would never be "
                    "called. If it is a helper, give it a name that does not start with on_."
                )
    return callbacks


def prepare_batches(objective: Objective, model: CausalLM, batches: list[Batch], step: int) -> list[Batch]:
    """Calls `objective.prepare`. A filler batch stays one, whatever is returned in its place."""
    prepared = objective.prepare(model, list(batches), step)
    if not isinstance(prepared, list) or [type(batch) for batch in prepared] != [Batch] * len(batches):
        raise RankError(f"{type(objective).__name__}.prepare must return a list with one Batch for each that it got.")
    return [after if before.tokens else after.as_filler() for before, after in zip(batches, prepared, strict=True)]
