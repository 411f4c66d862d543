"""A finetuning run's reply to one held-out prompt, before and after."""

from optimist.callbacks.base import Callback, TrainerView
from optimist.checkpoint.logs import read_records
from optimist.data.finetune.dataset import PREVIEW_CHARACTERS
from optimist.data.training_data import TrainingData
from optimist.model.decoding import generate
from optimist.model.sampling import Sampling, with_stop_ids
from optimist.storage.layout import EVENTS_FILE
from optimist.utils import console, files

SHOWN_LINES = 8


class SampleReplies(Callback):
    """The first reply is kept in events.jsonl, so that a resumed run has it too."""

    def __init__(self, data: TrainingData, is_wanted: bool) -> None:
        self.data = data
        self.prompt = list(data.sample_prompt) if is_wanted else []

    def on_train_start(self, trainer: TrainerView) -> None:
        if trainer.state.step == 0 and (reply := self._reply(trainer)) is not None:
            trainer.record_event("sample", prompt=files.fingerprint(self.prompt), reply=reply)

    def show(self, trainer: TrainerView) -> None:
        after = self._reply(trainer)
        if after is None or self.data.tokenizer is None:
            return
        key = files.fingerprint(self.prompt)
        events = read_records(trainer.run_dir.path / EVENTS_FILE)
        before = next(
            (each["reply"] for each in events if each.get("event") == "sample" and each["prompt"] == key), None
        )
        prompt = self.data.tokenizer.decode(self.prompt, with_specials=True)
        texts = {"A sample": "…" * (len(prompt) > PREVIEW_CHARACTERS) + prompt[-PREVIEW_CHARACTERS:]}
        replies = {"The reply": after} if before is None else {"The reply before": before, "The reply after": after}
        texts |= {title: _first_lines(reply) for title, reply in replies.items()}
        console.say(
            "\n" + "\n".join(f"{title}:\n{console.quoted(text.strip() or ' ')}" for title, text in texts.items())
        )

    def _reply(self, trainer: TrainerView) -> str | None:
        tokenizer, count = self.data.tokenizer, trainer.args.eval.max_new_tokens
        if not (tokenizer and count and self.prompt and trainer.fabric.is_global_zero):
            return None
        if trainer.strategy.shards:  # it would need all its ranks
            return None
        settings = with_stop_ids(trainer.model.generation_settings(), [tokenizer.eos_id, self.data.sample_stop_id])
        sampling = Sampling.from_generation_config(settings | {"do_sample": False}, is_stated=True)
        with trainer.fabric.autocast():  # frozen matrices may be in 16 bits
            ids = generate(trainer.model, self.prompt, count, sampling, vocab_size=tokenizer.vocab_size)
        return tokenizer.decode(ids)


def _first_lines(text: str) -> str:
    """An untuned model often repeats itself."""
    lines = text.strip().splitlines()
    return "\n".join(lines[:SHOWN_LINES]) + "…" * (len(lines) > SHOWN_LINES)
