"""`optimist evaluate --tasks`: lm-evaluation-harness on a trained model."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from args import UsageError, split_names
from optimist.inference.loaded import LoadedModel


@dataclass(frozen=True)
class TaskOptions:
    names: str | list[str]
    include_path: str | Path | None
    limit: int | None
    num_fewshot: int | None
    apply_chat_template: bool
    max_seq_length: int | None

    @cached_property
    def tasks(self) -> Any:
        from optimist.model.harness import Tasks  # it takes seconds, and is an extra

        tasks = Tasks(split_names(self.names), None if self.include_path is None else str(self.include_path))
        tasks.load()
        return tasks

    def check(self, model: LoadedModel) -> None:
        _ = self.tasks
        if self.apply_chat_template and not (model.tokenizer.chat_template or model.prompt_style == "chat"):
            raise UsageError(f"apply_chat_template cannot apply: {model.name} has no chat template.")


def run_tasks(model: LoadedModel, options: TaskOptions, with_samples: bool = False) -> dict[str, Any]:
    from optimist.model.harness import HarnessModel

    options.check(model)
    tasks, template = options.tasks, model.template()
    module = model.module(options.max_seq_length or model.saved.spec.context_length)
    adapter = HarnessModel(module, model.tokenizer, model.sampling([template]), template.chat.render)
    chosen = {name: getattr(options, name) for name in ("limit", "num_fewshot", "apply_chat_template")}
    return tasks.run(adapter, log_samples=with_samples, **chosen)
