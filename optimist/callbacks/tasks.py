"""`eval.tasks`: runs lm-evaluation-harness at each validation."""

from args import RunArgs, UsageError
from optimist.callbacks.base import Callback, TrainerView
from optimist.data.training_data import TrainingData
from optimist.distributed.watchdog import watch_work
from optimist.interfaces import Metrics
from optimist.model.decoding import for_inference
from optimist.model.sampling import Sampling, with_stop_ids
from optimist.utils import console


def benchmark_callbacks(args: RunArgs, data: TrainingData) -> list[Callback]:
    return [Benchmarks(args, data)] if args.eval.tasks else []


class Benchmarks(Callback):
    """Every rank runs every request, so that those of a sharded model stay in step."""

    def __init__(self, args: RunArgs, data: TrainingData) -> None:
        if data.tokenizer is None:
            raise UsageError("eval.tasks needs a tokenizer. Give --tokenizer_dir.", "eval.tasks")
        if not data.validation:
            raise UsageError(
                "eval.tasks run at each validation, which needs data.split or data.val_path.", "eval.tasks"
            )
        from optimist.model.harness import Tasks  # it takes seconds, and is an extra

        self.tokenizer = data.tokenizer
        self.tasks = Tasks(args.eval.task_names(), args.eval.include_path)
        self.stop_ids = sorted({data.tokenizer.eos_id, data.sample_stop_id or data.tokenizer.eos_id})
        self.tasks.load()

    def on_validation_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        from optimist.model.harness import HarnessModel

        model = trainer.model
        args = trainer.args
        settings = with_stop_ids(model.generation_settings(), self.stop_ids)
        sampling = Sampling.from_generation_config(settings, is_stated=True)
        watch = watch_work(args.train.stall_timeout, "running eval.tasks")
        with watch, for_inference(model), trainer.fabric.autocast():
            adapter = HarnessModel(model, self.tokenizer, sampling, uses_cache=not trainer.strategy.shards)
            results = self.tasks.run(adapter, limit=args.eval.task_limit, bootstrap_iters=0).get("results", {})
        scores = {
            f"tasks/{task}/{name.removesuffix(',none')}": float(value)
            for task, values in results.items()
            for name, value in values.items()
            if "," in name and "_stderr" not in name and isinstance(value, int | float)
        }
        metrics.update(scores)
        console.say(", ".join(f"{name.removeprefix('tasks/')} {value:.4g}" for name, value in scores.items()))
