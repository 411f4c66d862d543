"""What a pretraining run has taken from each corpus, so that a branch with another mixture goes on from there."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from args import RunArgs
from optimist.data.stages import Stage, by_key, continued, first_keys
from optimist.interfaces import TrainState
from optimist.planning.schedule import TrainingSchedule


@dataclass(frozen=True)
class KnownCorpus:
    """Its fields are a stored format.

    Attributes:
        fingerprint: Of its training tokens, with their number after a colon.
        seen: The share of them that the run has trained on at earlier sample lengths.
    """

    key: str
    name: str
    fingerprint: str
    seen: float = 0.0

    @property
    def tokens(self) -> int:
        return int(self.fingerprint.rpartition(":")[2])


@dataclass(frozen=True)
class DataHistory:
    """
    Attributes:
        corpora: All that the run and its parents have had.
        keys: Of those that it has now, in their order.
        stages: Those that have begun, and the planned ones.
    """

    corpora: Sequence[KnownCorpus] = ()
    keys: Sequence[str] = ()
    stages: Sequence[Stage] = ()

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "DataHistory":
        stages = [
            Stage(each["start"], dict(each["weights"]), each["taken"], each["fraction"]) for each in stored["stages"]
        ]
        return cls([KnownCorpus(**each) for each in stored["corpora"]], stages=stages)

    def to_dict(self, position: int) -> dict[str, Any]:
        stages = [asdict(each) | {"weights": list(map(list, each.weights.items()))} for each in self._begun(position)]
        return {"corpora": list(map(asdict, self.corpora)), "stages": stages}

    def edited(self, fingerprints: Mapping[str, str]) -> bool:
        """Whether a corpus has kept its name, and not its content."""
        known = {each.fingerprint for each in self.corpora}
        return any(fingerprints.get(each.name, each.fingerprint) not in known for each in self.corpora)

    def with_corpora(self, fingerprints: Mapping[str, str], are_the_same: bool) -> "DataHistory":
        """Finds each by its content, or by its place if they are known to be the same. A new one gets a new key."""
        if not self.corpora:
            keys = first_keys(len(fingerprints))
            return DataHistory(
                [KnownCorpus(key, *each) for key, each in zip(keys, fingerprints.items(), strict=True)], keys
            )
        corpora, keys = {each.key: each for each in self.corpora}, []
        for place, (name, content) in enumerate(fingerprints.items()):
            matches = [key for key, each in corpora.items() if each.fingerprint == content and key not in keys]
            key = matches[0] if matches else self.corpora[place].key if are_the_same else str(len(corpora))
            corpora[key] = KnownCorpus(key, name, content, corpora[key].seen if key in corpora else 0.0)
            keys.append(key)
        return DataHistory(list(corpora.values()), keys, self.stages)

    def at_new_length(self, position: int, earlier_length: int) -> "DataHistory":
        """Samples of another length are other samples, so every corpus starts a new epoch."""
        taken = self.taken_before(position)
        shares = [
            min(1.0, taken.get(each.key, 0) / max(1, (each.tokens - 1) // earlier_length)) for each in self.corpora
        ]
        corpora = [
            replace(each, seen=1 - (1 - each.seen) * (1 - share))
            for each, share in zip(self.corpora, shares, strict=True)
        ]
        return DataHistory(corpora, self.keys)

    def planned(
        self, args: RunArgs, schedule: TrainingSchedule, state: TrainState, has_new_weights: bool
    ) -> "DataHistory":
        """With the stages of `data.path` that are still to come, each at the step nearest to its fraction."""
        begun = self._begun(state.data_position)
        shift = state.data_position - state.samples
        planned = [
            Stage(
                shift + schedule.samples_after(round(at * schedule.total_steps)),
                by_key(self.keys, weights),
                fraction=at,
            )
            for at, weights in args.data.stages()
            if has_new_weights or not begun or at > begun[-1].fraction
        ]
        return replace(self, stages=continued(begun, planned, state.data_position))

    def seen_before(self, position: int, end: int) -> float:
        """The expected share of the samples between those positions that was trained on at earlier lengths."""
        before, after = self.taken_before(position), self.taken_before(end)
        return sum(each.seen * (after.get(each.key, 0) - before.get(each.key, 0)) for each in self.corpora) / max(
            1, end - position
        )

    def taken_before(self, position: int) -> dict[str, int]:
        begun = self._begun(position)
        return begun[-1].taken_before(position) if begun else {}

    def _begun(self, position: int) -> list[Stage]:
        return [stage for stage in self.stages if stage.start < position]
