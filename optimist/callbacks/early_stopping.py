"""`eval.keep_best` and `eval.patience`."""

import math

from optimist.callbacks.base import Callback, TrainerView
from optimist.interfaces import Metrics
from optimist.storage.layout import BEST


class EarlyStopping(Callback):
    """Saves best/, and ends the run after `eval.patience` validations without a new best. Its state is `state.best`."""

    def on_train_start(self, trainer: TrainerView) -> None:
        if _is_out_of_patience(trainer):
            trainer.request_stop("eval.patience", finished=True)

    def on_validation_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        best = trainer.state.best
        step = trainer.state.step
        if best is None or best.metric not in metrics or _is_out_of_patience(trainer):
            return
        value = metrics[best.metric]
        sign = -1 if best.metric.startswith(("val_accuracy", "val_reward")) else 1
        if math.isfinite(value) and (best.value is None or sign * value < sign * best.value):
            best.value = value
            best.step = step
            best.validations_since = 0
            trainer.request_checkpoint(BEST)
        elif step > best.last_judged_step:  # a step that is repeated after resuming or a rollback counts once
            best.validations_since += 1
        best.last_judged_step = max(step, best.last_judged_step)
        if _is_out_of_patience(trainer):
            trainer.record_event("early_stop", best_step=best.step)
            trainer.request_stop("eval.patience", finished=True)


def _is_out_of_patience(trainer: TrainerView) -> bool:
    best = trainer.state.best
    patience = trainer.args.eval.patience
    return best is not None and patience is not None and best.validations_since >= patience
