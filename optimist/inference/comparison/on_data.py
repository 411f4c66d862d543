"""Compares two models on the examples of each data set. Only one of them is in memory at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from args import ExampleArgs, UsageError
from optimist.data.finetune.samples import Sample
from optimist.data.tokenizer import Tokenizer
from optimist.inference.comparison import paired
from optimist.inference.comparison.findings import Example, Finding, Findings
from optimist.inference.evaluate import Limits, is_positive, is_right, margins_of, say_data, summarize
from optimist.inference.loaded import LoadedModel
from optimist.inference.run_data import find_sets
from optimist.inference.scoring import EncodedSet, encode_set, score_set
from optimist.model.decoding import Prompt
from optimist.utils import console

FEWEST_EXAMPLES = 30  # with fewer, each window of a long text counts as one
SHOWN_EXAMPLES = 24
TEXT_PROMPT_TOKENS = 32
REPLY_TOKENS = 160


@dataclass
class _Side:
    """One model's part. `groups` has, for each of its units, the number of the example in which it is compared."""

    encoded: EncodedSet
    units: np.ndarray
    groups: np.ndarray
    scores: Any = None

    def sums(self, name: str) -> np.ndarray:
        return np.bincount(self.groups, self.scores[name])

    def samples(self, group: int) -> list[Sample]:
        """Its first one, or both of a pair."""
        sides = 1 + self.encoded.has_pairs
        unit = int(self.units[np.searchsorted(self.groups, group)])
        return [self.encoded.samples[sides * unit + side] for side in range(sides)]


def compare_on_data(
    model: LoadedModel,
    baseline: LoadedModel,
    data: ExampleArgs,
    limits: Limits,
    findings: Findings,
    with_examples: bool,
) -> dict[str, Any]:
    length = min(each.saved.spec.sample_length(limits.max_seq_length) for each in (model, baseline))
    same_tokens = _ordinary_tokens(model.tokenizer) == _ordinary_tokens(baseline.tokenizer)
    sets: dict[str, tuple[_Side, _Side]] = {}
    for name, found in find_sets(model.folder, data, limits.part).items():
        ours = encode_set(model, found, limits.part, length)
        with console.muted():
            theirs = encode_set(baseline, found, limits.part, length)
        sets[name] = _pair(ours, theirs, limits.max_samples, same_tokens)
    say_data({name: ours.encoded for name, (ours, _) in sets.items()})
    for index, loaded in ((1, baseline), (0, model)):
        (baseline if loaded is model else model).unload()
        for side in (sides[index] for sides in sets.values()):
            side.scores = score_set(loaded, side.encoded, side.units, limits.micro_batch_size)
    if not same_tokens:
        findings.notes.append("The tokenizers differ, so both losses are per token of the model's.")

    by_set = {name: _metrics(name or "data", [sides], same_tokens, findings) for name, sides in sets.items()}
    metrics = (
        _metrics("all sets", list(sets.values()), same_tokens, findings) if len(sets) > 1 else dict(*by_set.values())
    )
    if with_examples:
        findings.examples += _most_changed(model, baseline, sets, same_tokens)
    return metrics | ({} if "" in sets else {"sets": by_set})


def _ordinary_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    return tokenizer.backend.get_vocab(with_added_tokens=False)


def _pair(ours: EncodedSet, theirs: EncodedSet, max_samples: int | None, same_tokens: bool) -> tuple[_Side, _Side]:
    """Where the two models cut or drop the examples differently, those that both have are compared whole."""
    units = ours.subset(max_samples)
    if same_tokens and np.array_equal(ours.rows, theirs.rows):
        rows, groups = np.unique(ours.rows[units], return_inverse=True)
        groups = groups if len(rows) >= FEWEST_EXAMPLES else np.arange(len(units))
        return _Side(ours, units, groups), _Side(theirs, units, groups)
    rows = np.intersect1d(ours.rows[units], theirs.rows)
    sides = []
    for encoded in (ours, theirs):
        own = np.flatnonzero(np.isin(encoded.rows, rows))
        whole = np.diff(encoded.samples.cache.examples, prepend=0)[rows].sum()
        if not len(own) or whole != len(own) * (1 + encoded.has_pairs):
            raise UsageError("the two models would not be scored on the same text. Give a file with no --data.split.")
        sides.append(_Side(encoded, own, np.searchsorted(rows, encoded.rows[own])))
    return sides[0], sides[1]


def _metrics(name: str, sets: list[tuple[_Side, _Side]], same_tokens: bool, findings: Findings) -> dict[str, Any]:
    def sums(column: str, side: int) -> np.ndarray:
        return np.concatenate([sides[side].sums(column) for sides in sets])

    ours, theirs = (np.concatenate([sides[side].scores for sides in sets]) for side in (0, 1))
    metrics = summarize(ours)
    loss = paired.of_ratios(sums("loss", 0), sums("targets", 0), sums("loss", 1), sums("targets", int(same_tokens)))
    found = [Finding(name, "loss", len(sums("loss", 0)), loss, lower_is_better=True)]
    for metric, values_of in {"accuracy": is_right, "margin": margins_of}.items():
        if len(values := values_of(ours)):
            found.append(Finding(name, metric, len(values), paired.of_means(values, values_of(theirs)), False))
    if "margin" in metrics:
        metrics["reward_accuracy"] = float(is_positive(margins_of(ours) - margins_of(theirs)).mean())
        findings.notes.append(f"In {name}, the margin grew for {metrics['reward_accuracy']:.1%} of the pairs.")
    findings.rows += found
    return metrics | {key: value for each in found for key, value in each.difference.as_metrics(each.metric).items()}


def _most_changed(
    model: LoadedModel, baseline: LoadedModel, sets: dict[str, tuple[_Side, _Side]], same_tokens: bool
) -> list[Example]:
    """Of each set, so that one in which the model forgot a little is not crowded out by one that it learned."""
    chosen: list[tuple[Example, list[list[int]]]] = []
    for name, (ours, theirs) in sets.items():
        before = theirs.sums("loss") / (theirs if same_tokens else ours).sums("targets")
        after = ours.sums("loss") / ours.sums("targets")
        changes = ours.sums("margin") - theirs.sums("margin") if ours.encoded.has_pairs else after - before
        for group in np.argsort(-np.abs(changes), kind="stable")[: max(4, SHOWN_EXAMPLES // len(sets))]:
            parts = [_divide(sample) for sample in ours.samples(group)]
            titles = ("Chosen", "Rejected") if ours.encoded.has_pairs else ("Reference",)
            references = {title: model.tokenizer.decode(ids) for title, (_, ids) in zip(titles, parts, strict=True)}
            title = f"{name and f'{name}, '}example {ours.scores['row'][np.searchsorted(ours.groups, group)] + 1:,}"
            if ours.encoded.has_pairs:
                title += f", margin from {theirs.sums('margin')[group]:+.3g} to {ours.sums('margin')[group]:+.3g}"
            prompt = model.tokenizer.decode(parts[0][0], with_specials=True)
            example = Example(title, (before[group], after[group]), prompt, references)
            chosen.append((example, [parts[0][0], _divide(theirs.samples(group)[0])[0]]))
    if len(sets) > 1:
        chosen.sort(key=lambda each: -abs(each[0].losses[1] - each[0].losses[0]))
    for side, loaded in enumerate((model, baseline)):
        for (example, _), reply in zip(chosen, _replies(loaded, [prompts[side] for _, prompts in chosen]), strict=True):
            example.replies.insert(0, reply)
        loaded.unload()
    return [example for example, _ in chosen]


def _divide(sample: Sample) -> tuple[list[int], list[int]]:
    """The ids before its last reply, and that reply's. Of a text, its start is the prompt."""
    ids, is_target = sample.ids[sample.start : sample.stop], sample.is_target[sample.start : sample.stop]
    context = np.flatnonzero(~is_target[1:])
    start = context[-1] + 2 if len(context) else min(TEXT_PROMPT_TOKENS, len(ids) // 2)
    return ids[:start].tolist(), ids[start : None if len(context) else start + REPLY_TOKENS].tolist()


def _replies(model: LoadedModel, prompts: list[list[int]]) -> list[str]:
    """Greedy, so that what differs is the models and not their luck."""
    decoder = model.decoder(max(map(len, prompts)) + REPLY_TOKENS)
    templates = [model.template(style) for style in {model.prompt_style, *model.prompts.by_kind.values(), "chat"}]
    completions = decoder.complete(
        (Prompt(ids, REPLY_TOKENS) for ids in prompts), model.sampling(templates, temperature=0)
    )
    replies: list[str] = []
    with console.ProgressBar("Replying", len(prompts), as_percentage=True) as bar:
        for ids, (completion,) in zip(prompts, completions, strict=True):
            replies.append(model.tokenizer.decode_after(ids, completion.text_ids) + "…" * (completion.end != "stop"))
            bar.show(len(replies))
    return replies
