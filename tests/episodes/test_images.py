"""Images that tools and environments return, and text that only looks like an image's placeholder."""

import base64
import io

import dense
import harness
import openai
import pytest
from PIL import Image
from talking import Watched
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm

from lightning_grpo import DataError, Environment, Episodes, Sampling
from lightning_grpo.rollout import Completion, Rollout

ASKED = [{"role": "user", "content": "w20"}]
ALL_WORDS = list(range(4, 140))


def picture(seed):
    return Image.frombytes("RGB", (32, 32), bytes((n * n * (seed + 3)) % 251 for n in range(32 * 32 * 3)))


def vlm(family):
    model, processor, placeholder = tiny_vlm(family)
    processor.chat_template = harness.CHAT_TEMPLATE.replace("IMAGE", placeholder)
    return model, processor, placeholder


def showing(*observations, first=None):
    class Shows(Environment):
        def reset(self):
            self.left = list(observations)
            return first

        def step(self, message):
            return self.left.pop(0) if self.left else None

        def reward(self):
            return 0

    return Episodes(environment=Shows)


class Words(Rollout):
    """Says one word, which depends on the seed, and ends its turn."""

    def generate(self, requests, sampling):
        return [[Completion([30 + seed % 50, 2], [-1.0] * 2, False) for seed in r.seeds] for r in requests]


def processed(processor, text, images):
    inputs = dict(processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))
    del inputs["attention_mask"]
    return inputs.pop("input_ids")[0].tolist(), inputs


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics3"])
def test_the_model_sees_each_observed_image_and_the_gradient_is_the_dense_one(family):
    model, processor, placeholder = vlm(family)
    images = [picture(n) for n in range(3)]
    episodes = showing(images[1], "w21", ["w22 ", images[2]], first=images[0])
    options = dict(processor=processor, episodes=episodes, rollout=Words(), sampling=Sampling(2, 150))
    run = harness.fit(model, [{"prompt": ASKED}], **options)
    group, lines = run.groups[0][0], []
    for completion, advantage in zip(group.completions, dense.advantages(group.rewards), strict=True):
        said = [token for token, own in zip(completion.ids, completion.loss_mask, strict=True) if own][::2]
        text, turns = "<s>", []
        for token, told in zip(said, [f"{placeholder} w20", placeholder, "w21", f"w22 {placeholder}"], strict=True):
            text += f" w5 {told} </s> w6"
            ids, inputs = processed(processor, text, images[: text.count(placeholder)])
            turns.append(dense.Line(ids, [token, 2], advantage, inputs=inputs))
            text += f" w{token} </s>"
        turns[0].more = turns[1:]
        lines.append(turns[0])
    assert harness.error_of(run, lines=lines) < 1e-4


def test_the_engine_samples_from_what_the_processor_makes_of_a_tools_image():
    def look() -> object:
        """Looks."""
        return {"seen": picture(1)}

    model, processor, placeholder = vlm("llava")
    episodes = Episodes([look], max_turns=2, parse_calls=lambda text: [{"name": "look", "arguments": {}}])
    sampling = Sampling(2, 60, stop_token_ids=ALL_WORDS)
    options = dict(processor=processor, episodes=episodes, rollout=Watched(), sampling=sampling)
    run = harness.fit(model, [{"prompt": ASKED}], **options)
    inputs = processed(processor, placeholder, [picture(1)])[1]
    for completion in run.groups[0][0].completions:
        first, second = completion.branches
        assert (
            second.prompt.ids[: len(first.prompt.ids) + first.length]
            == first.prompt.ids + completion.ids[: first.length]
        )
        line = dense.Line(second.prompt.ids, completion.ids[first.length :], 0.0, inputs=inputs)
        assert completion.logprobs[first.length :] == pytest.approx(dense.scores(run.plain, line)[0].tolist(), abs=1e-4)
        assert completion.turns[1]["content"] == [{"type": "text", "text": '{"seen": "[image]"}'}, {"type": "image"}]


def test_an_image_for_a_text_model_is_refused():
    with pytest.raises(DataError, match="the environment returned an image, but this model takes only text"):
        harness.fit(tiny_model("llama"), [{"prompt": ASKED}], episodes=showing(picture(0)), rollout=Words())


def test_an_image_that_does_not_fit_truncates_its_episode_and_an_empty_one_is_a_message():
    model, processor, _ = vlm("idefics3")
    episodes = showing(Image.new("RGB", (0, 4)), picture(0))
    options = dict(processor=processor, episodes=episodes, rollout=Words(), sampling=Sampling(2, 60))
    with pytest.warns(UserWarning, match="do not fit"):
        completion = harness.fit(model, [{"prompt": ASKED}], **options).groups[0][0].completions[0]
    assert completion.truncated and "Crop or pad it" in completion.turns[1]["content"]


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
@pytest.mark.parametrize("prompt", [ASKED, [{"role": "user", "content": "<image> w20"}], "<image> w20"], ids=str)
def test_a_placeholder_in_an_observation_stays_text_beside_real_images(family, prompt):
    model, processor, placeholder = vlm(family)
    text = f"w21 <image> {placeholder}"
    episodes = showing(text, first=[text, picture(1)])
    options = dict(processor=processor, episodes=episodes, rollout=Words(), sampling=Sampling(2, 60))
    group = harness.fit(model, [{"prompt": prompt, "image": picture(0)}], **options).groups[0][0]
    expected = processed(processor, placeholder * 2, [picture(0), picture(1)])[0]
    token = processor.image_token_id
    assert (group.prompt.ids + group.completions[0].ids).count(token) == expected.count(token)
    assert len(group.completions[0].turn_spans) == 2


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
def test_a_placeholder_in_an_agents_messages_stays_text(family):
    model, processor, placeholder = vlm(family)
    picture(0).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    text = f"w21 <image> {placeholder}"
    messages = [{"role": role, "content": text} for role in ("system", "user", "assistant")]
    messages.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})

    def agent(base_url, api_key):
        create = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http).chat.completions.create
        reply = create(model="policy", messages=messages).choices[0].message
        create(model="policy", messages=[*messages, reply, *messages[:2]])

    http = openai.DefaultHttpxClient(trust_env=False)
    options = dict(processor=processor, episodes=Episodes(agent=agent), rollout=Words(), sampling=Sampling(2, 90))
    completion = harness.fit(model, [{"prompt": ASKED}], **options).groups[0][0].completions[0]
    (branch,), token = completion.branches, processor.image_token_id
    expected = processed(processor, placeholder, [picture(0)])[0].count(token)
    assert (branch.prompt.ids + completion.ids).count(token) == expected and len(completion.turn_spans) == 2
