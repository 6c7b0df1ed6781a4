import harness
import pytest
from harness import fit
from real_templates import FAMILIES, real_tokenizer
from tiny_models import tiny_model

from lightning_grpo import Environment, Episodes, PromptDataModule, Sampling
from lightning_grpo.rollout import Completion, Rollout

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a prime, s'il vous plaît."}]


def train(tokenizer, rows, **arguments):
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=4096)
    return fit(model, PromptDataModule(rows), processor=tokenizer, **arguments)


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **options)["input_ids"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_gets_the_ids_of_transformers_and_the_dense_gradient(family):
    run = train(tokenizer := real_tokenizer(family), [{"prompt": CHAT}])
    assert run.groups[0][0].prompt.ids == ids_of(tokenizer, CHAT)
    assert harness.error_of(run) < 1e-4


@pytest.mark.parametrize("family", ["smollm2", "llama3_1", "gemma3"])
def test_an_episode_is_the_chat_that_the_template_would_write(family):
    class Says(Rollout):
        def generate(self, requests, sampling):
            asked.extend(requests)
            ids = tokenizer.encode(f"Seven.{tokenizer.eos_token}", add_special_tokens=False)
            return [[Completion(list(ids), [-1.0] * len(ids), False) for _ in request.seeds] for request in requests]

    class Asks(Environment):
        def step(self, message):
            return "Another?"

        def reward(self):
            return 0.0

    tokenizer, asked, episodes = real_tokenizer(family), [], Episodes(environment=Asks, max_turns=2)
    train(tokenizer, [{"prompt": CHAT}], rollout=Says(), episodes=episodes, sampling=Sampling(2, 200))
    turns = [{"role": "assistant", "content": "Seven."}, {"role": "user", "content": "Another?"}]
    assert asked[-1].ids == ids_of(tokenizer, [*CHAT, *turns])


@pytest.mark.parametrize("family", FAMILIES)
def test_text_parts_give_the_ids_of_the_plain_chat(family):
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT]
    run = train(tokenizer := real_tokenizer(family), [{"prompt": in_parts}], rollout=harness.Scripted())
    assert run.groups[0][0].prompt.ids == ids_of(tokenizer, CHAT)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_string_gets_the_template_exactly_once(family):
    tokenizer = real_tokenizer(family)
    chat = [{"role": "user", "content": f"What does {tokenizer.eos_token} mean?"}]
    written = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    run = train(tokenizer, [chat[0]["content"], written], rollout=harness.Scripted())
    assert [group.prompt.ids for group in run.groups[0]] == [ids_of(tokenizer, chat)] * 2
