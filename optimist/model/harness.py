"""Runs lm-evaluation-harness on a `CausalLM`. Requests are tokenized and cut as its Hugging Face backend does."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from args import UsageError
from optimist.causal_lm import CausalLM
from optimist.errors import RunError
from optimist.interfaces import Head
from optimist.model.decoding import Decoder, Prompt
from optimist.model.sampling import Sampling
from optimist.utils import console
from optimist.utils.text import did_you_mean

try:
    import lm_eval
    from lm_eval import utils
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
except ImportError as error:
    raise UsageError(f"tasks need lm-evaluation-harness: pip install 'optimist[eval]'. ({error})") from error

BATCH_TOKENS = 2048
LOGIT_ROWS = 256


class HarnessModel(TemplateLM):
    """`tokenizer` is Optimist's, and `render_chat` takes a list of messages and whether to add a generation prompt."""

    def __init__(
        self, model: CausalLM, tokenizer: Any, sampling: Sampling, render_chat: Any = None, uses_cache: bool = True
    ) -> None:
        super().__init__()
        self.model = model
        self.ours = tokenizer
        self.sampling = sampling
        self.render_chat = render_chat
        self.uses_cache = uses_cache
        self._device = next(model.parameters()).device

    @property
    def eot_token_id(self) -> int:
        return self.ours.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self.ours.eos_id if self.ours.bos_id is None else self.ours.bos_id

    @property
    def tokenizer_name(self) -> str:
        return self.ours.fingerprint

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.render_chat(chat_history, add_generation_prompt, continue_final_message=not add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = next(self.ours.encode_all([string], with_specials=True))
        has_prefix = add_special_tokens is None and ids[:1] == [self.prefix_token_id]
        return ids if add_special_tokens is False or has_prefix else self.ours.prefix + ids

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[tuple[Any, ...]]:
            rolling = utils.get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.model.max_seq_length, 1
            )
            return [(None, *utils.make_disjoint_window(window)) for window in rolling]

        by_text = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens(list(itertools.chain(*by_text))))
        return [sum(next(scores)[0] for _ in each) for each in by_text]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Requests with the same settings share a batch."""
        by_settings: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            by_settings.setdefault(repr(request.args[1]), []).append(index)
        decoder = Decoder(self.model, self.ours.vocab_size, uses_cache=self.uses_cache)
        texts: dict[int, str] = {}
        with console.ProgressBar("Generating", len(requests), as_percentage=True) as bar:
            for indices in by_settings.values():
                contexts = {index: requests[index].args[0] for index in indices}
                for index, text in zip(
                    indices, self._generate(decoder, contexts, requests[indices[0]].args[1]), strict=True
                ):
                    texts[index] = text
                    bar.show(len(texts))
        return [texts[index] for index in range(len(requests))]

    def _generate(self, decoder: Decoder, contexts: dict[int, str], given: dict[str, Any]) -> Iterator[str]:
        options: dict[str, Any] = dict(normalize_gen_kwargs(given))
        until = handle_stop_sequences(options.pop("until"), self.ours.decode([self.eot_token_id], with_specials=True))
        count = options.pop("max_gen_toks")
        del options["do_sample"]
        if options.get("num_beams") == 1:  # which is no search
            del options["num_beams"]
        if unknown := options.keys() - {field.name for field in dataclasses.fields(Sampling)}:
            raise UsageError(f"a task sets {min(unknown)} for generating, which Optimist does not apply.")
        length = self.model.max_seq_length
        if count >= length:
            raise UsageError(f"a task generates up to {count:,} tokens, and the model's context is {length:,}.")
        sampling = dataclasses.replace(self.sampling, **{"temperature": 0.0, **options})

        def has_stop_string(ids: list[int]) -> bool:
            text = self.ours.decode(ids, with_specials=True)
            return any(stop and stop in text for stop in until)

        def prompt(index: int, context: str) -> Prompt:
            ids = self.tok_encode(context)[count - length :] or [self.prefix_token_id]
            return Prompt(ids, count, (torch.initial_seed(), index), is_finished=has_stop_string)  # the harness's seed

        for (completion,) in decoder.complete(itertools.starmap(prompt, contexts.items()), sampling):
            yield postprocess_generated_text(self.ours.decode(completion.text_ids), until, None)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Requests with the same inputs, as options of one token have, share a row."""
        length = self.model.max_seq_length
        by_inputs: dict[tuple[int, ...], list[int]] = {}
        for index, (_, context, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= length:
                raise UsageError(f"a task scores {len(continuation):,} tokens, and the model's context is {length:,}.")
            self.ours.check_token_id(max(context + continuation), self.model.vocab_size)
            by_inputs.setdefault(tuple((context + continuation)[-length - 1 : -1]), []).append(index)
        rows = sorted(by_inputs, key=len, reverse=True)
        scores: dict[int, tuple[float, bool]] = {}
        with console.ProgressBar("Scoring", len(requests), as_percentage=True) as bar:
            start = 0
            while start < len(rows):
                batch = rows[start : start + max(1, BATCH_TOKENS // len(rows[start]))]
                wanted = {index: (row, requests[index][2]) for row, ids in enumerate(batch) for index in by_inputs[ids]}
                scores.update(zip(wanted, self._score(batch, list(wanted.values())), strict=True))
                start += len(batch)
                bar.show(len(scores))
        return [scores[index] for index in range(len(requests))]

    @torch.no_grad()
    def _score(self, rows: list[tuple[int, ...]], wanted: list[tuple[int, list[int]]]) -> list[tuple[float, bool]]:
        def score(hidden: Tensor, head: Head) -> Tensor:
            results = []
            for row, continuation in wanted:
                states = hidden[row, len(rows[row]) - len(continuation) : len(rows[row])]
                targets = torch.tensor(continuation, device=hidden.device)
                sums = hidden.new_zeros(2, dtype=torch.float32)
                for part, ids in zip(states.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True):
                    logits = head(part).float().log_softmax(-1)
                    sums += torch.stack([logits.gather(1, ids[:, None]).sum(), (logits.argmax(-1) != ids).sum()])
                results.append(sums)
            return torch.stack(results)

        padded = torch.tensor([(*row, *[0] * (len(rows[0]) - len(row))) for row in rows], device=self.device)
        return [(total, not misses) for total, misses in self.model(padded, head_fn=score).tolist()]


class Tasks:
    """Tasks by name, from the harness's own and those in the folder `include_path`. It refuses unknown ones at once."""

    def __init__(self, names: Sequence[str], include_path: str | None) -> None:
        folder = str(Path(include_path).expanduser()) if include_path else None
        if folder and not Path(folder).is_dir():
            raise UsageError(f"include_path: there is no folder {include_path}.")
        self.names = list(names)
        self.aggregations: dict[str, Any] = {}
        """Once they are loaded, each task's function for each metric."""
        # Listing the harness's own tasks takes seconds.
        self.manager: Any = TaskManager(include_path=folder, include_defaults=False) if folder else None
        if self.manager is None or not set(names) <= set(self.manager.all_tasks) or self._has_groups():
            self.manager = TaskManager(include_path=folder)
        for name in names:
            if name not in self.manager.all_tasks:
                advice = (
                    did_you_mean(name, self.manager.all_tasks) or " For your own, give the folder of its YAML file."
                )
                raise UsageError(f"lm-evaluation-harness has no task {name!r}.{advice}")

    def load(self) -> None:
        """Reads or downloads their data."""
        with _keeping_random_state():
            try:
                tasks = self.manager.load(self.names)["tasks"]
            except Exception as error:  # a task's file may cause any
                raise RunError(f"cannot load {', '.join(self.names)}: {type(error).__name__}: {error}") from error
        for name, task in tasks.items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UsageError(
                    f"the task {name} runs code that the model writes, which Optimist never does. Export the model, "
                    "and run lm_eval on that in a sandbox."
                )
            self.aggregations[name] = task.aggregation()

    def run(self, model: HarnessModel, log_samples: bool = False, **options: Any) -> dict[str, Any]:
        """`options` are `simple_evaluate`'s. The result is empty on a rank other than a node's first."""
        with _keeping_random_state():
            found = lm_eval.simple_evaluate(
                model, tasks=self.names, task_manager=self.manager, log_samples=log_samples, **options
            )
        return dict(found or {})

    def _has_groups(self) -> bool:
        return not set(self.names) <= set(self.manager.all_subtasks)


def format_results(results: dict[str, Any]) -> str:
    return utils.make_table(results)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """The harness seeds every generator."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
