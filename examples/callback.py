"""A callback: logs a moving average of the loss, and stops once the validation loss is low enough."""

import optimist


class StopAtLoss(optimist.Callback):
    def __init__(self, target):
        self.target = target
        self.average = None

    def on_step_end(self, trainer, metrics):
        if "skipped" not in metrics:
            self.average = metrics["loss"] if self.average is None else 0.9 * self.average + 0.1 * metrics["loss"]
            metrics["average_loss"] = self.average  # goes to metrics.jsonl and TensorBoard

    def on_validation_end(self, trainer, metrics):
        if metrics["val_loss"] < self.target:
            trainer.request_stop("the target loss")

    # With these two, a resumed run continues the same average.
    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


def main(args):
    return optimist.pretrain(args, callbacks=[StopAtLoss(5.0)])


if __name__ == "__main__":
    outcome = main(optimist.load_config("pretrain", overrides={"eval.interval": 20}))
    print(optimist.load(outcome.checkpoint).generate("def ", max_new_tokens=40))
