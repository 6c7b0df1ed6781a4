"""Agents on the real `openai` client."""

import asyncio
import base64
import contextlib
import io
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dense
import harness
import launch
import openai
import pytest
import requests
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from remote import Remote, dawdle
from talking import Says, Watched, call, characters, line_of
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm

from lightning_grpo import Episodes, GRPOLoss, PromptDataModule, RewardError, Sampling
from lightning_grpo.callbacks import CompletionLogger

ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}


def train(agent, engine=None, rows=1, count=4, tokens=300, limits=None, **options):
    model = tiny_model("llama", max_position_embeddings=512, num_hidden_layers=2)
    data = PromptDataModule([{"prompt": f"Go {n}", "number": n} for n in range(rows)], batch_size=rows, chat=True)
    options = dict(rewards=[], rollout=engine or Says("It is {#}"), processor=characters()) | options
    episodes = Episodes(agent=agent, **limits or {})
    return harness.fit(model, data, episodes=episodes, sampling=Sampling(count, tokens), **options)


def client_for(base_url, api_key):
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, http_client=HTTP)


HTTP = openai.DefaultHttpxClient(trust_env=False)  # making one takes longer than a test's episode


def user(text):
    return {"role": "user", "content": text}


def chat(client, messages, **options):
    return client.chat.completions.create(model="policy", messages=messages, **options).choices[0].message


def test_an_agent_with_tools_and_streaming_sees_what_a_server_would_give_it():
    finals = []

    async def solve(prompt, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            (model,) = (await client.models.list()).data
            options = dict(model=model.id, tools=[ADD], temperature=0, stream_options={"include_usage": True})
            async with client.chat.completions.stream(messages=prompt, **options) as stream:
                first = await stream.get_final_completion()
            (wanted,) = first.choices[0].message.tool_calls
            result = {"role": "tool", "tool_call_id": wanted.id, "content": wanted.function.arguments}
            messages = [*prompt, first.choices[0].message.model_dump(), result]
            last = await client.chat.completions.create(model=model.id, messages=messages, tools=[ADD])
        finals.append((first, last))
        return int(last.choices[0].message.content[-1])

    engine = Says("Well. " + call("add", a=1), "It is {#}")
    run = train(solve, engine, rewards=[lambda completion: len(completion)], callbacks=[CompletionLogger("out")])
    first, last = finals[0]
    assert (first.choices[0].message.content, first.choices[0].finish_reason) == ("Well.", "tool_calls")
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == tuple(map(len, engine.seen[0]))
    assert (last.usage.total_tokens, last.choices[0].finish_reason) == (sum(map(len, engine.seen[-1])), "stop")
    assert characters().decode(engine.seen[-1][0]) == (
        f'[add]<user>Go 0</s>\n<assistant>Well. {call("add", a=1)}</s>\n<tool>{{"a": 1}}</s>\n<assistant>'
    )
    digits = [int(completion.text[-1]) for completion in run.groups[0][0].completions]
    assert run.groups[0][0].rewards == [digit + 7 for digit in digits]
    assert run.logged[0]["train/rewards/agent"] == sum(digits) / 4 and run.logged[0]["train/episode/branches"] == 1
    page = Path("out/report.html").read_text()
    assert page.index("&lt;tool_call&gt;") < page.index("<small>tool · add</small>") < page.index("It is ")


def grows(ask, opening):
    messages = [opening]
    for number in range(3):
        messages += [ask(messages), user(f"More {number}")]


def rewrites(ask, opening):
    first = ask([opening])
    second = ask(messages := [opening, first, user("More")])
    third = ask(summary := [opening, {"role": "assistant", "content": "In short: " + second["content"]}, user("So?")])
    ask([*summary, third, user("End")])
    ask([*messages[:2], user("Or else")])  # back to an earlier turn


def holds_two(ask, opening):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(grows, [ask] * 2, [user(opening["content"] + side) for side in "LR"]))


def run_script(script, **options):
    """Each episode names itself in its messages, so that what the engine saw can be sorted by episode."""
    names, rewards = iter(range(100)), {}

    def agent(base_url, api_key, number):
        def ask(messages):
            texts.append(chat(client, messages, max_tokens=5).content)
            return {"role": "assistant", "content": texts[-1]}

        client, name, texts = client_for(base_url, api_key), next(names), []
        script(ask, user(f"Episode {name}."))
        rewards.setdefault(number, {})[name] = reward = zlib.crc32("".join(sorted(texts)).encode()) % 7
        return reward

    run, lines = train(agent, engine := Watched(), rows=2, count=3, **options), []
    for group in rewards.values():
        for name, advantage in zip(group, dense.advantages(list(group.values())), strict=True):
            own = [turn for turn in engine.seen if f"Episode {name}." in characters().decode(turn[0])]
            lines.append(line_of(own, advantage))
    return run, lines, engine


@pytest.mark.parametrize(("script", "branches"), [(grows, 1), (rewrites, 3), (holds_two, 2)])
@pytest.mark.parametrize(
    "settings", [{"loss_type": "grpo"}, {"loss_type": "grpo", "importance_sampling_level": "sequence"}]
)
def test_the_gradient_is_the_dense_one_over_what_the_model_saw_and_sampled(script, branches, settings):
    settings = settings | {"beta": 0.1, "entropy_coef": 0.01, "epsilon": 0.01}
    run, lines, engine = run_script(script, loss=GRPOLoss(**settings), num_iterations=2, micro_batch_tokens=128)
    assert any(characters().encode(characters().decode(ids)) != ids for _, ids in engine.seen)
    assert run.logged[0]["train/episode/branches"] == branches
    assert harness.error_of(run, lines=lines, **settings) < 1e-4
    assert harness.error_of(run, 1, old=0, lines=lines, **settings) < 1e-4


def spread_script(strategy):
    def agent(prompt, base_url, api_key, number):
        client = client_for(base_url, api_key)
        texts = [chat(client, [user(f"{n} {number}")], max_tokens=4).content for n in range(1 + 2 * number)]
        return zlib.crc32("".join(texts).encode()) % 7

    model, rows = tiny_model("llama", num_hidden_layers=2), [{"prompt": "Go", "number": n} for n in range(2)]
    data = PromptDataModule(rows, batch_size=2 if strategy == "single" else 1, shuffle=False)
    options = dict(rewards=[], episodes=Episodes(agent=agent), processor=characters(), trainer=launch.spread(strategy))
    return harness.fit(model, data, loss=GRPOLoss("vespo"), **options).steps[0].gradient


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_with_unequal_episodes_give_the_gradient_of_one(strategy, tmp_path):
    first, _ = launch.results(spread_script, tmp_path, strategy)
    assert dense.relative_error(first, spread_script("single")) < 1e-4


def test_max_tokens_and_stop_shorten_a_reply_and_only_what_was_kept_is_trained():
    replies = []

    def agent(prompt, base_url, api_key):
        create = client_for(base_url, api_key).chat.completions.create
        for options in ({"max_completion_tokens": 3}, {"stop": ["is", "nothing"]}):
            choice = create(model="any", messages=prompt, **options).choices[0]
            replies.append((choice.message.content, choice.finish_reason))

    completion = train(agent, count=2, rewards=[harness.varied]).groups[0][0].completions[0]
    assert set(replies) == {("It ", "length"), ("It ", "stop")}
    assert characters().decode(completion.ids) == "It It is" and not completion.truncated


@pytest.mark.parametrize(("limits", "tokens"), [({"max_turns": 3}, 300), ({}, 20)])
def test_the_limits_cover_all_branches_and_an_agent_that_meets_one_is_truncated_not_failed(limits, tokens):
    def agent(prompt, base_url, api_key):
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(lambda n: chat(client_for(base_url, api_key), [user(str(n))]), range(5)))

    run = train(agent, count=2, tokens=tokens, limits=limits, rewards=[harness.varied])
    assert [(len(c.ids), c.truncated, c.overran, c.error) for c in run.groups[0][0].completions] == [
        (min(24, tokens), True, True, None)
    ] * 2


def test_a_bad_request_gets_an_error_in_openais_shape_and_the_episode_goes_on():
    keys, found = [], {}
    picture = {"type": "image_url", "image_url": {"url": "picture.png"}}
    bodies = {
        "n": {"n": 2},
        "tool_choice": {"tool_choice": "required"},  # without tools
        "response_format": {"response_format": {"type": "json_object"}},
        "must be a list": {"messages": "Go"},
        "roles": {"messages": [{"role": ["user"], "content": "Go"}]},
        "without a function": {"messages": [{"role": "assistant", "tool_calls": [1]}]},
        "named function": {"tools": [{"type": "web_search"}]},
        "max_tokens": {"max_tokens": 0},
        "data:image": {"messages": [user([picture])]},
        "too long": {"messages": [user("x" * 600)]},
        "MiB": {"messages": [user("x" * (17 << 20))]},
    }

    def agent(prompt, base_url, api_key):
        def post(key=api_key, route="chat/completions", **options):
            reply = http.post(f"{base_url}/{route}", headers={"Authorization": f"Bearer {key}"}, **options)
            return reply.status_code, reply.json()["error"]["code"], reply.json()["error"]["message"]

        keys.append(api_key)
        if len(keys) == 3:  # in the second step
            found.update({name: post(json={"messages": prompt} | body) for name, body in bodies.items()})
            found["over"], found["wrong"] = post(keys[0], json={}), post("sk-wrong", json={})
            found["serves POST"], found["Expecting"] = post(route="responses", json={}), post(data="{")
            found["recursion"] = post(data="[" * 10**5)
        assert base_url.startswith("http://127.0.0.1:")
        return len(chat(client_for(base_url, api_key), prompt).content)

    http = requests.Session()
    http.trust_env = False
    run = train(agent, count=2, trainer={"max_steps": 2})
    assert run.logged[1]["train/episode/failed"] == 0 and len(set(keys)) == 4
    for name, (status, _, message) in found.items():
        assert name in message and status == {"MiB": 413, "over": 401, "wrong": 401, "serves POST": 404}.get(name, 400)
    assert found["too long"][1] == "context_length_exceeded" and len(found) == len(bodies) + 5


def faulty(fault, every=4):
    count, over = iter(range(1000)), threading.Event()

    def agent(prompt, base_url, api_key):
        is_faulty = next(count) % every == 0
        if is_faulty and fault == "silent":
            return 1.0
        reward = int(chat(client_for(base_url, api_key), prompt).content[-1])
        if is_faulty and fault == "hangs":
            over.wait(5)
        return {"raises": lambda: 1 / 0, "text": lambda: "good"}[fault]() if is_faulty else reward

    return agent


FAULTS = {"raises": "ZeroDivisionError", "hangs": "silent for", "silent": "no reply", "text": "Return a number"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_agent_costs_its_own_episode_and_stops_a_run_in_which_all_are(fault):
    scored, limits = [], {"call_timeout": 1 if fault == "hangs" else 60}
    with pytest.warns(UserWarning, match=FAULTS[fault]):
        run = train(faulty(fault), rewards=[lambda completion: scored.append(completion) or 0], limits=limits)
    group = run.groups[0][0]
    whole = [c for c in group.completions if c.error is None]
    assert run.logged[0]["train/episode/failed"] == 0.25 and len(scored) == len(whole) == 3
    advantages = dense.advantages([int(c.text[-1]) for c in whole])
    lines = [dense.Line(group.prompt.ids, c.ids, advantage) for c, advantage in zip(whole, advantages, strict=True)]
    assert harness.error_of(run, lines=lines) < 1e-4
    with pytest.raises(RewardError, match=f"Every episode fails. On train, row 0, the agent.*{FAULTS[fault]}"):
        train(faulty(fault, every=1), limits=limits)


def test_an_agent_that_needs_a_missing_column_is_refused_at_the_start():
    with pytest.raises(RewardError, match="The agent needs 'answer'"):
        train(lambda base_url, api_key, answer: 0)


@pytest.fixture
def deterministic():
    yield {"deterministic": True}
    harness.torch.use_deterministic_algorithms(False)


def test_an_async_agent_may_block_on_the_endpoint_even_where_turns_are_in_step(deterministic):
    async def agent(prompt, base_url, api_key):
        return int(chat(client_for(base_url, api_key), prompt).content[-1])

    assert train(agent, count=2, trainer=deterministic).logged[0]["train/episode/failed"] == 0


async def dawdling(prompt, base_url, api_key):
    client, messages = client_for(base_url, api_key), list(prompt)
    for turn in range(3):
        await asyncio.to_thread(dawdle, 0.1)
        reply = await asyncio.to_thread(chat, client, messages, max_tokens=4)
        messages = [*messages, reply, user("More")] if turn else [user(f"You said {reply.content}")]
    return zlib.crc32(reply.content.encode()) % 7


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.slow
def test_a_deterministic_run_repeats_and_resumes_bit_for_bit(lag, deterministic):
    def run(**options):
        engine = Remote(tiny_model("llama", max_position_embeddings=512, num_hidden_layers=2)) if lag else Watched()
        trainer = deterministic | {"max_steps": 2, "enable_checkpointing": "callbacks" in options}
        done = train(dawdling, engine, count=3, max_staleness=lag, trainer=trainer, **options)
        return harness.weights_of(done.module.model), [c.logprobs for c in done.groups[-1][0].completions]

    whole = run(callbacks=[ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)])
    for weights, logprobs in (run(), run(ckpt_path="saved/step=1.ckpt")):
        assert logprobs == whole[1] and all(weight.equal(whole[0][name]) for name, weight in weights.items())


def test_an_agent_can_show_the_model_an_image():
    model, processor, _ = tiny_vlm("idefics3")
    processor.chat_template = harness.CHAT_TEMPLATE.replace("IMAGE", processor.image_token)
    image, file = Image.effect_noise((32, 32), 60).convert("RGB"), io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    messages = [user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "w20"}])]

    def agent(base_url, api_key):
        chat(client_for(base_url, api_key), messages)

    run = harness.fit(model, [{"prompt": "w10"}], processor=processor, episodes=Episodes(agent=agent))
    text = processor.apply_chat_template(json.loads(json.dumps(messages)), add_generation_prompt=True, tokenize=False)
    inputs = dict(processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt"))
    ids, _ = inputs.pop("input_ids")[0].tolist(), inputs.pop("attention_mask")
    lines = [dense.Line(ids, one.ids, one.advantage, inputs=inputs) for one in harness.lines_of(run.groups[0])]
    assert harness.error_of(run, lines=lines) < 1e-4


def test_an_agent_that_retries_for_ever_at_a_limit_is_cut_short():
    def agent(prompt, base_url, api_key):
        with contextlib.suppress(openai.AuthenticationError, openai.APIConnectionError):
            while True:
                with contextlib.suppress(openai.BadRequestError):
                    chat(client_for(base_url, api_key), prompt)

    run = train(agent, count=2, limits={"max_turns": 2, "call_timeout": 1}, rewards=[harness.varied])
    assert [run.logged[0][f"train/{name}"] for name in ("truncated", "episode/turns", "episode/failed")] == [1, 2, 0]


@pytest.mark.parametrize(("options", "cause"), [({}, "KeyError"), ({"n": 2}, "Its last request got: n above 1")])
def test_the_cause_is_shown_after_a_cut_off_reply_and_after_a_refusal_that_the_agent_hid(options, cause):
    def agent(prompt, base_url, api_key):
        with contextlib.suppress(openai.BadRequestError):
            return {}[chat(client_for(base_url, api_key), prompt, **options).content]

    with pytest.raises(RewardError, match=cause):
        train(agent, count=2, tokens=3)


def test_a_stop_string_that_closes_a_call_leaves_the_call():
    def agent(prompt, base_url, api_key):
        return len(chat(client_for(base_url, api_key), prompt, tools=[ADD], stop="</tool_call>").tool_calls)

    assert train(agent, Says(call("add", a=1) + " and more"), count=2).logged[0]["train/reward"] == 1


def test_max_agents_bounds_those_that_run_also_in_step(deterministic):
    def agent(prompt, base_url, api_key):
        return len(chat(client_for(base_url, api_key), prompt).content)

    train(agent, engine := Says("Hi"), count=5, limits={"max_agents": 2}, trainer=deterministic)
    assert engine.batches == [2, 2, 1]


def test_a_resume_goes_on_past_a_batch_in_which_every_episode_fails():
    def agent(prompt, base_url, api_key):
        return len(chat(client_for(base_url, api_key), prompt).content) / works

    works, saver = 1, ModelCheckpoint("saved")
    train(agent, count=2, callbacks=[saver], trainer={"enable_checkpointing": True})
    works = 0
    assert train(agent, count=2, ckpt_path=saver.best_model_path, trainer={"max_steps": 2}).trainer.global_step == 2


def test_an_async_agent_may_clean_up_when_the_run_fails():
    class Fails(Says):
        def generate(self, requests, sampling):
            raise OSError("gone")

    async def agent(prompt, base_url, api_key):
        try:
            await asyncio.to_thread(chat, client_for(base_url, api_key), prompt)
        finally:
            await asyncio.sleep(0.2)
            closed.append(api_key)

    closed = []
    with pytest.raises(OSError, match="gone"):
        train(agent, Fails(), count=2)
    assert len(closed) == 2
