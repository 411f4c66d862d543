"""`optimist chat`: a conversation with a model."""

from collections.abc import Iterator

from args import UsageError
from optimist.causal_lm import CausalLM
from optimist.data.finetune.conversation import Conversation, Message, reply, request
from optimist.data.finetune.segment_ids import encode_prompt
from optimist.data.finetune.templates import PromptTemplate
from optimist.model.decoding import Decoder, Prompt
from optimist.model.sampling import Sampling
from optimist.utils import console


class Chat:
    """A conversation, from `TrainedModel.chat`. It keeps the model's KV cache from one turn to the next.

    Attributes:
        messages: The turns so far, each with a `role` and a `content`.
    """

    def __init__(
        self, model: CausalLM, template: PromptTemplate, sampling: Sampling, system: str, max_new_tokens: int, seed: int
    ) -> None:
        self._model = model
        self._template = template
        self._sampling = sampling
        self._decoder = Decoder(model, template.tokenizer.vocab_size)
        self._context = model.max_seq_length
        self._max_new_tokens = max_new_tokens
        self._next_seed = seed
        self._opening = [Message("system", (system,))] if system else []
        self.messages: list[Message] = list(self._opening)

    def send(self, text: str) -> str:
        """The reply to a user's turn."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """Yields the reply in pieces, as it is generated. A reply that is cut short is kept as far as it got."""
        tokenizer = self._template.tokenizer
        messages, prompt = self._fitting([*self.messages, request(text)])
        tokenizer.check_token_id(max(prompt), self._model.vocab_size)
        self._model.max_seq_length = self._context  # `generate` may have shortened it since the last turn
        tokens = self._decoder.stream(Prompt(prompt, self._max_new_tokens, (self._next_seed,)), self._sampling)
        self._next_seed += 1
        ids: list[int] = []
        shown = ""
        try:
            for token in tokens:
                ids.append(token)
                so_far = tokenizer.decode(ids).rstrip("\ufffd")  # a character may span several tokens
                if len(so_far) > len(shown):
                    yield so_far[len(shown) :]
                    shown = so_far
            rest = tokenizer.decode(ids)[len(shown) :]
            if rest:
                yield rest
        finally:
            self.messages = [*messages, reply(tokenizer.decode(ids))]

    def reset(self) -> None:
        """Forgets every turn but the system message."""
        self.messages = list(self._opening)

    def _fitting(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """The conversation without its oldest turns, if it leaves too little room for a reply, and its ids."""
        room = min(self._max_new_tokens, self._context // 4)
        first = len(self._opening)
        for start in range(first, len(messages), 2):
            kept = messages[:first] + messages[start:]
            ids = encode_prompt(self._template, self._template.prompt_for(Conversation("chat", tuple(kept))))
            if len(ids) + room <= self._context:
                break
        if len(ids) > self._context:
            raise UsageError(f"this turn takes {len(ids):,} tokens, and the model's context is {self._context:,}.")
        if start > first:
            console.warn(f"the model's context of {self._context:,} tokens is full, so it forgets the oldest turns.")
        return kept, ids
