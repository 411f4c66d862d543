"""What a GRPO run shows of its rollouts: metrics, a file of completions, and an end where there is nothing to learn."""

import json
import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from optimist.callbacks.base import Callback, TrainerView
from optimist.checkpoint.logs import read_records
from optimist.distributed.collectives import all_gather, sync_errors
from optimist.errors import ObjectiveError
from optimist.interfaces import Metrics
from optimist.objectives.grpo import GRPO, SQUARE, Group
from optimist.storage.layout import COMPLETIONS_FILE
from optimist.storage.run_owner import claim_log
from optimist.utils import console
from optimist.utils.intervals import mean_interval

KEPT_STEPS = 100
# A run has no signal if that many of its last groups, in that many steps, have less than that share with one.
WINDOW_GROUPS, WINDOW_STEPS, LEAST_SIGNAL = 100, 10, 0.02


class RewardReport(Callback):
    state_key = "rewards"

    def __init__(self, objective: GRPO) -> None:
        self.objective = objective
        self.recent: list[list[float]] = []
        """For each of the last steps: its groups, those with a signal, and its share of truncated completions."""
        self.has_had_signal = False
        self.lines: list[dict[str, Any]] = []

    def on_train_start(self, trainer: TrainerView) -> None:
        if trainer.run_dir.is_writer:
            claim_log(trainer.run_dir.owner, COMPLETIONS_FILE)
            self.lines = list(read_records(trainer.run_dir.path / COMPLETIONS_FILE))
        self._write(trainer, [])

    def on_step_start(self, trainer: TrainerView) -> None:
        self.objective.groups = []
        if self._has_no_signal() and not self.has_had_signal:
            truncated = np.mean([each[2] for each in self.recent])
            self.recent = []  # so that it can be resumed with other settings
            advice = "Finetune on a few solved examples first, add easier or harder prompts, or give a graded reward"
            if truncated > 0.5:
                advice += f". {truncated:.0%} of the completions were cut short: raise objective.max_new_tokens"
            raise ObjectiveError(
                f"nearly no group has a signal, which takes finished completions with different rewards. {advice}. "
                f"{COMPLETIONS_FILE} shows what the model writes."
            )

    def on_step_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        groups = self.objective.groups
        values: dict[str, list[Any]] = defaultdict(list)
        own = self._values(groups) if not trainer.fabric.global_rank % trainer.strategy.dims.model else {}
        for each in all_gather(trainer.fabric, own):
            for name, found in each.items():
                values[name] += found
        if not values["reward"]:  # a step of train.skip_steps
            return
        surprise = values.pop("surprise")
        metrics |= {name: float(np.mean(found)) for name, found in values.items() if found}
        metrics["entropy"] = sum(surprise) / sum(values["completion_length"])
        signals = [len(values["no_signal"]), values["no_signal"].count(False), metrics["truncated"]]
        self.recent = [*self.recent, signals][-max(WINDOW_STEPS, math.ceil(WINDOW_GROUPS / signals[0])) :]
        if self._has_no_signal() and self.has_had_signal:
            console.say("Nearly no group has a signal any more, so the run ends here. To go on, add new prompts.")
            trainer.request_stop("no signal", finished=True)
        self.has_had_signal |= len(self.recent) >= WINDOW_STEPS and self._signal_share() >= LEAST_SIGNAL
        with sync_errors(trainer.fabric):
            self._write(trainer, groups[:1])

    def on_validation_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        if SQUARE in metrics:
            count = trainer.validation_sizes["val_reward"]  # type: ignore[attr-defined]
            metrics["val_reward_low"], metrics["val_reward_high"] = mean_interval(
                metrics["val_reward"], metrics[SQUARE], count
            )
        for name in [name for name in metrics if name.startswith(SQUARE)]:
            del metrics[name]

    def state_dict(self) -> dict[str, Any]:
        return {"recent": self.recent, "has_had_signal": self.has_had_signal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent, self.has_had_signal = state["recent"], state["has_had_signal"]

    def _signal_share(self) -> float:
        return sum(each[1] for each in self.recent) / sum(each[0] for each in self.recent)

    def _has_no_signal(self) -> bool:
        is_full = len(self.recent) >= WINDOW_STEPS and sum(each[0] for each in self.recent) >= WINDOW_GROUPS
        return is_full and self._signal_share() < LEAST_SIGNAL

    def _values(self, groups: list[Group]) -> dict[str, list[Any]]:
        rewards, episodes = self.objective.rewards, [each for group in groups for each in group.episodes]
        scores = [each for group in groups for each in group.scores.tolist()]
        return {
            "reward": [each for group in groups for each in group.rewards.tolist()],
            **{
                f"reward/{name}": [each[place] for each in scores if not math.isnan(each[place])]
                for place, name in enumerate(rewards.names)
            },
            **{f"reward/{name}": found for name, found in rewards.logged.items() if name not in rewards.names},
            "no_signal": [not group.advantages.any() for group in groups],
            "completion_length": [each.sampled for each in episodes],
            "truncated": [each.is_truncated for each in episodes],
            "surprise": [each.surprise for each in episodes],
        }

    def _write(self, trainer: TrainerView, groups: list[Group]) -> None:
        """It keeps the first step's group, and the last steps'."""
        if not trainer.run_dir.is_writer:
            return
        step = trainer.state.step
        last_kept = step - 1 if groups else step
        self.lines = [
            each for each in self.lines if each["step"] <= last_kept and not 1 < each["step"] <= step - KEPT_STEPS
        ]
        for group in groups:
            assert group.row.template is not None
            decode = partial(group.row.template.tokenizer.decode, with_specials=True)
            for episode, reward in zip(group.episodes, group.rewards.tolist(), strict=True):
                line = {"step": step, "prompt": decode(group.row.ids), "completion": decode(episode.ids)}
                self.lines.append(line | {"reward": reward, "truncated": episode.is_truncated})
        content = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in self.lines)
        trainer.run_dir.owner.write(COMPLETIONS_FILE, content.encode())
