"""What `optimist.load` returns: the commands on a trained model, as methods."""

import importlib.util
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from args import ExampleArgs, UsageError
from optimist.config.options import check_export
from optimist.config.parse import evaluation_data, read_overrides
from optimist.data.finetune.segment_ids import encode_prompt
from optimist.export.request import ExportRequest
from optimist.inference.chat import Chat
from optimist.inference.comparison.baseline import Comparison
from optimist.inference.evaluate import Limits, evaluate_model
from optimist.inference.loaded import LoadedModel
from optimist.inference.replies import Request, reply_to_file
from optimist.inference.tasks import TaskOptions, run_tasks
from optimist.model.decoding import Completion
from optimist.utils import console
from optimist.utils.process import preserve_process_state

StrPath = str | os.PathLike[str]


class TrainedModel(LoadedModel):
    """What `load` returns. The weights are read on first use, and then kept.

    Attributes:
        folder: The checkpoint. A Hugging Face model's is its converted copy in the cache.
        backend: "native", "transformers" or "factory".
        tokenizer: It has `encode` and `decode`.
        prompt_style: The one that it was finetuned with. Else chat for a model that came with a template, or plain.
    """

    module = LoadedModel.module  # so that the reference lists it

    def generate(
        self,
        prompt: str | Sequence[str] = "",
        *,
        input: str = "",
        system: str = "",
        prompt_style: str | None = None,
        max_new_tokens: int = 200,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 42,
        samples: int | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """The reply to the prompt, or in the plain style the prompt with its continuation.

        For a list of prompts it returns a list, and with `samples` each reply is a list of that many. Sampling defaults
        to the model's generation settings, or else to a temperature of 0.8 and a `top_k` of 50.
        """
        request = _request(max_new_tokens, samples, seed, batch_size, temperature=temperature, top_k=top_k, top_p=top_p)
        texts = [prompt] if isinstance(prompt, str) else list(prompt)
        if not all(isinstance(text, str) for text in texts):
            raise UsageError("a prompt is a string, and several are a list of strings. For rows, see generate_file.")
        template, tokenizer = self.template(prompt_style), self.tokenizer
        prompts = [
            encode_prompt(template, template.prompt(text, input, system)) or [tokenizer.eos_id] for text in texts
        ]
        decoder = self.decoder(max(map(len, prompts), default=0) + max_new_tokens, batch_size)
        for ids in prompts:
            decoder.check_fits(ids)
            tokenizer.check_token_id(max(ids), decoder.model.vocab_size)

        def text_of(ids: list[int], completion: Completion) -> str:
            return tokenizer.decode(ids + completion.text_ids if template.style == "plain" else completion.text_ids)

        sampling = self.sampling([template], samples or 1, **request.sampling)
        found = list(decoder.complete(map(request.prompt, prompts, range(len(prompts))), sampling))
        if any(each.end == "context" for completions in found for each in completions):
            console.say(f"The model's context of {decoder.model.max_seq_length:,} tokens is full, so it stops there.")
        replies = [
            [text_of(ids, each) for each in completions] for ids, completions in zip(prompts, found, strict=True)
        ]
        results = replies if samples else [reply for (reply,) in replies]
        return results[0] if isinstance(prompt, str) else results

    def generate_file(
        self,
        data: StrPath | list[str] | ExampleArgs,
        out: StrPath,
        *,
        max_new_tokens: int = 200,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 42,
        samples: int | None = None,
        batch_size: int | None = None,
        **data_options: Any,
    ) -> dict[str, int]:
        """Writes each row of a file with its reply to `out`, as JSON lines, and goes on from any that are there.

        Returns the number of `rows` and of those with `errors`, and this call's `new_tokens` and `unfinished` replies.
        """
        request = _request(max_new_tokens, samples, seed, batch_size, temperature=temperature, top_k=top_k, top_p=top_p)
        args = _data_args(data, data_options)
        if args.path is None or args.split or args.val_path or args.mixture()[1:]:
            raise UsageError("generate replies to every row of --data.path, and takes no split, val_path or weights.")
        args.path = args.mixture()[0][0]
        return reply_to_file(self, args, Path(out).expanduser(), request, batch_size)

    @preserve_process_state()
    def evaluate(
        self,
        data: StrPath | list[str] | ExampleArgs | None = None,
        *,
        part: str | None = None,
        max_samples: int | None = None,
        max_seq_length: int | None = None,
        micro_batch_size: int = 4,
        baseline: "StrPath | TrainedModel | None" = None,
        page: StrPath | None = None,
        **data_options: Any,
    ) -> dict[str, Any]:
        """The metrics of `optimist evaluate --json` on a file, folder or glob. `split="95,5"` is `--data.split`.

        Without data, it takes what the run validated on. With a `baseline`, it can write the comparison to `page`.
        """
        _check_range(
            1, math.inf, max_samples=max_samples, max_seq_length=max_seq_length, micro_batch_size=micro_batch_size
        )
        if part not in (None, "val", "test"):
            raise UsageError(f"part is {part!r}. It must be val or test, and needs a split.")
        args, limits = _data_args(data, data_options), Limits(part, max_samples, max_seq_length, micro_batch_size)
        if baseline is None:
            if page is not None:
                raise UsageError("page cannot apply: it needs a baseline.")
            return evaluate_model(self, args, limits)
        return Comparison(self, baseline, page).run(args, limits, None)

    @preserve_process_state()
    def evaluate_tasks(
        self,
        tasks: str | list[str],
        *,
        include_path: str | Path | None = None,
        limit: int | None = None,
        num_fewshot: int | None = None,
        apply_chat_template: bool = False,
        max_seq_length: int | None = None,
        baseline: "StrPath | TrainedModel | None" = None,
    ) -> dict[str, Any]:
        """What lm-evaluation-harness's `simple_evaluate` returns, whose options these are. It needs the extra eval.

        A `baseline` adds `baseline_results` and `differences`.
        """
        _check_range(1, math.inf, limit=limit, max_seq_length=max_seq_length)
        options = TaskOptions(tasks, include_path, limit, num_fewshot, apply_chat_template, max_seq_length)
        return run_tasks(self, options) if baseline is None else Comparison(self, baseline).run(None, None, options)

    def chat(
        self,
        *,
        system: str = "",
        prompt_style: str | None = None,
        max_new_tokens: int = 512,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 42,
    ) -> Chat:
        """Starts a conversation. Sampling defaults to `generate`'s."""
        request = _request(max_new_tokens, None, seed, None, temperature=temperature, top_k=top_k, top_p=top_p)
        template = self.dialogue_template(prompt_style)
        if template.style == "plain":
            console.warn("this model was not tuned on chats or instructions, so it will only continue your text.")
        sampling = self.sampling([template], 1, **request.sampling)
        return Chat(self.module(self.saved.spec.context_length), template, sampling, system, max_new_tokens, seed)

    @preserve_process_state()
    def export(
        self,
        out_dir: str | Path,
        format: str = "transformers",
        dtype: str | None = None,
        *,
        text_only: bool = False,
        push: str | None = None,
        public: bool = False,
    ) -> Path:
        """Writes into a folder for transformers, peft or litgpt, or a file for gguf. All but peft merge an adapter.

        Args:
            dtype: By default that of the published model that it comes from, or else float32, and for gguf f16.
            text_only: Leaves out a multimodal model's other towers.
            push: A repository on the Hugging Face Hub, to which the export is then uploaded.
            public: Lets that repository be public.
        """
        check_export(Path(out_dir), format, dtype, push, public)
        if format == "gguf" and not importlib.util.find_spec("gguf"):
            raise UsageError("--format gguf needs the package gguf: pip install 'optimist[gguf]'")
        self.follow_checkpoint()
        from optimist.export.job import export  # it imports transformers, which takes seconds

        target = Path(out_dir).expanduser().resolve()
        request = ExportRequest(self.saved, self.template(), self.dialogue_template(), target, format, dtype, text_only)
        export(request, push, public)
        return target


def _data_args(data: Any, options: dict[str, Any]) -> ExampleArgs:
    if not isinstance(data, ExampleArgs):
        return evaluation_data(read_overrides({"data": {"path": data, **options}}))
    if options:
        raise UsageError(f"{min(options)} cannot apply: set it in the ExampleArgs.")
    return data


def _request(max_new_tokens: int, samples: int | None, seed: int, batch_size: int | None, **sampling: Any) -> Request:
    _check_range(1, math.inf, max_new_tokens=max_new_tokens, samples=samples, batch_size=batch_size)
    _check_range(1, math.inf, top_k=sampling["top_k"])
    _check_range(0, math.inf, temperature=sampling["temperature"], seed=seed)
    _check_range(0, 1, top_p=sampling["top_p"])
    return Request(max_new_tokens, samples, seed, sampling)


def _check_range(low: float, high: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not low <= value <= high:
            limits = f"from {low} to {high}" if high < math.inf else f"at least {low}"
            raise UsageError(f"{name} is {value}, but must be {limits}.", name)
