"""A tokenizer of characters, and engines that write what a test wants and remember what they saw."""

import json
import random

import dense
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lightning_grpo.rollout import Completion, Rollout, TransformersRollout

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def characters():
    """The ids from 128 up are pairs of letters, which it reads back as two."""
    pairs = {f"{chr(97 + n % 26)}{chr(65 + n // 26)}": 128 + n for n in range(32)}
    letters = Tokenizer(models.WordLevel({"</s>": 2, **{chr(n): n for n in range(10, 127)}, **pairs}, "?"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>", chat_template=TEMPLATE)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Says(Rollout):
    """The n-th message in each chat. A {#} in one becomes a digit that depends on the seed."""

    def __init__(self, *messages):
        self.messages, self.seen, self.batches = messages, [], []

    def generate(self, requests, sampling):
        def one(request, seed):
            turn = self.context.tokenizer.decode(request.prefix).count("<assistant>")
            text = self.messages[min(turn, len(self.messages) - 1)].replace(
                "{#}", str(random.Random(seed).randrange(10))
            )
            ids = [*self.context.tokenizer.encode(text, add_special_tokens=False), 2]
            kept = ids[: request.max_new_tokens]
            self.seen.append((request.ids, kept))
            return Completion(kept, [-1.0] * len(kept), truncated=kept != ids)

        self.batches.append(sum(len(request.seeds) for request in requests))
        return [[one(request, seed) for seed in request.seeds] for request in requests]


class Finishes(Rollout):
    """In the n-th turn, finishes the first message from the n-th on that begins as the context's last one does."""

    def __init__(self, *messages):
        self.messages, self.seen = messages, []

    def generate(self, requests, sampling):
        def one(request, seed):
            *earlier, begun = tokenizer.decode(request.ids).split("<assistant>")
            text = next(text for text in self.messages[len(earlier) - 1 :] if text.startswith(begun))
            text = text.removeprefix(begun).replace("{#}", str(random.Random(seed).randrange(10)))
            ids = [*tokenizer.encode(text, add_special_tokens=False), 2]
            self.seen.append((request.ids, ids))
            return Completion(ids, [-1.0] * len(ids), False)

        tokenizer = self.context.tokenizer
        return [[one(request, seed) for seed in request.seeds] for request in requests]


class Watched(TransformersRollout):
    """The default engine."""

    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    def generate(self, requests, sampling):
        results = super().generate(requests, sampling)
        self.seen += [(r.ids, c.ids) for r, some in zip(requests, results, strict=True) for c in some]
        return results


def line_of(turns, advantage):
    """For the dense reference: an episode as the (context, sampled ids) of its turns, each read by itself."""
    (prompt, ids), *others = turns
    return dense.Line(prompt, ids, advantage, more=[dense.Line(*turn, advantage) for turn in others])
