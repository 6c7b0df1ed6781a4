"""The real engine. Each test has processes of its own, since vLLM keeps global state."""

import filtered
import harness
import launch
import openai
import pytest
import torch
import tracking
from tiny_models import tiny_model
from tracking import ENGINE, LORA, assert_tracks

from lightning_grpo import EngineError, Episodes, Sampling
from lightning_grpo.rollout import VLLMRollout


def engine(**options):
    return VLLMRollout(engine_kwargs=ENGINE, sleep=True, **options)


def track(folder, strategy, lora, rows=None):
    options = dict(trainer=launch.spread(strategy), lora=lora, batch_size=None if strategy == "single" else 1)
    run = tracking.train(folder, engine(), rows or tracking.LONG_PROMPTS, **options)
    assert run.logged[-1]["train/sampler/weight"] == pytest.approx(1, abs=0.02 if rows else 1e-3)
    assert run.logged[-1]["train/sampler/capped"] == 0
    return tracking.gaps(run, folder, lora, rows)


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [("single", None), ("single", LORA), ("single", LORA | {"use_dora": True}), ("ddp", LORA), ("fsdp", None)],
    ids=["tied head", "lora", "dora as a merged copy", "ddp", "fsdp"],
)
def test_the_sampler_tracks_large_updates(folder, tmp_path, strategy, lora):
    for found in launch.results(track, tmp_path, folder, strategy, lora, ranks=1 if strategy == "single" else 2):
        assert_tracks(found)


@pytest.mark.parametrize("lora", [None, {"r": 8, "target_modules": r".*text_model.*_proj"}], ids=["full", "lora"])
def test_the_sampler_tracks_a_vision_language_model(vlm, tmp_path, lora):
    assert_tracks(*launch.results(track, tmp_path, vlm[0], "single", lora, vlm[1], ranks=1))


def every_filter(folder):
    class Shared(VLLMRollout):
        """Starts one engine for several modules."""

        def setup(self, context):
            self.context = context
            super().setup(context)

    rollout = Shared(engine_kwargs=ENGINE)
    return {name: tracking.filtered_errors(folder, rollout, rule) for name, rule in filtered.FILTERS.items()}


def test_the_gradient_is_that_of_the_filtered_distribution(folder, tmp_path):
    (found,) = launch.results(every_filter, tmp_path, folder, ranks=1)
    assert all(error < 1e-3 and gap < 1e-4 for error, gap, _ in found.values())
    assert 0 < found["min_p"][2] < found["top_k"][2] == 1  # some sets are longer than vLLM's list


def in_bf16(folder):
    rollout = VLLMRollout(engine_kwargs=ENGINE | {"dtype": "bfloat16", "hf_overrides": {"rms_norm_eps": 1e-6}})
    options = dict(sampling=Sampling(4, 8, top_p=0.5), trainer={"precision": "bf16-mixed"}, num_iterations=2)
    run = tracking.train(folder, rollout, steps=2, lora=LORA, **options)
    return rollout.llm.model_config.head_dtype, run.module.non_finite_steps, run.logged[-1]["train/sampler/gap"]


def test_in_bf16_the_engines_logits_are_float32_and_a_filter_stays_finite(folder, tmp_path):
    ((dtype, skipped, gap),) = launch.results(in_bf16, tmp_path, folder, ranks=1)
    assert (dtype, skipped) == (torch.float32, 0)
    assert gap < 0.05


def resume(folder):
    run = tracking.train(folder, engine(), steps=4, ckpt_path="three.ckpt")
    assert len(run.steps) == 1
    return tracking.gaps(run, folder)


def test_the_first_rollout_after_a_resume_has_the_trained_weights(folder, tmp_path):
    tracking.train(folder, None).trainer.save_checkpoint(tmp_path / "three.ckpt")
    assert_tracks(*launch.results(resume, tmp_path, folder, ranks=1))


def without_sync(folder):
    class Stale(VLLMRollout):
        def sync(self):
            pass

    with pytest.raises(EngineError, match="weights may be stale"):
        tracking.train(folder, Stale(engine_kwargs=ENGINE))


def test_the_guard_fires_when_the_sync_is_disabled(folder, tmp_path):
    assert launch.start(without_sync, tmp_path, folder, ranks=1)[0] == [0]


def many_syncs():
    model = harness.adapted(tiny_model("llama", **tracking.SHAPE).bfloat16())
    frozen = {name: weight.clone() for name, weight in model.named_parameters() if not weight.requires_grad}
    state = torch.get_rng_state()
    run = tracking.train(model, rollout := engine(), steps=1)
    assert torch.equal(state, torch.get_rng_state())
    for _ in range(100):
        rollout.sync()
    assert len(rollout.llm.llm_engine.list_loras()) <= 1
    return run.logged[0]["train/sampler/gap"], all(torch.equal(model.get_parameter(k), v) for k, v in frozen.items())


def test_a_model_without_files_samples_and_its_bf16_weights_survive_100_syncs(tmp_path):
    ((gap, untouched),) = launch.results(many_syncs, tmp_path, ranks=1)
    assert untouched
    assert gap < 0.1


def quantised(folder):
    options = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    return [
        step["train/sampler/gap"] for step in tracking.train(folder, engine(), lora=LORA, model_kwargs=options).logged
    ]


def test_qlora_has_a_steady_gap_that_the_guard_accepts(folder, tmp_path):
    (gaps,) = launch.results(quantised, tmp_path, folder, ranks=1)
    assert 0 < max(gaps) < 3 * gaps[0]


def turns_and_stops(folder):
    class Echo:
        def reset(self):
            pass

        def step(self, message):
            return "w30 w31"

        def reward(self):
            return 0.0

    sampling = Sampling(num_generations=4, max_new_tokens=40, temperature=tracking.TEMPERATURE, stop=["w1", "w2"])
    episodes, greedy = Episodes(environment=Echo, max_turns=3), Sampling(2, 4, temperature=0)
    run = tracking.train(folder, engine(), sampling=sampling, episodes=episodes, val_sampling=greedy)
    run.trainer.validate(run.module, harness.PromptDataModule(val=harness.rows()), verbose=False)
    first, second = run.module.groups[0].completions
    assert first.ids == second.ids
    return run.logged[-1]


def test_episodes_stop_strings_and_greedy_validation(folder, tmp_path):
    (logged,) = launch.results(turns_and_stops, tmp_path, folder, ranks=1)
    assert logged["train/episode/turns"] > 1
    assert logged["train/sampler/gap"] < 1e-3
    assert "sync_dist" not in (tmp_path / "rank-0.log").read_text()


def an_agent(folder):
    def agent(prompt, base_url, api_key):
        create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        messages = [{"role": "user", "content": prompt}]
        messages += [create(model="policy", messages=messages, max_tokens=3).choices[0].message, *messages]
        text = create(model="policy", messages=messages, max_tokens=3).choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="maximum context length is 400"):
            create(model="policy", messages=[{"role": "user", "content": harness.words(450)}])
        return len(text)

    rollout = VLLMRollout(engine_kwargs=ENGINE | {"max_model_len": 400})
    options = dict(sampling=Sampling(4, 200, tracking.TEMPERATURE), episodes=Episodes(agent=agent))
    return tracking.train(folder, rollout, steps=2, **options).logged[-1]


def test_an_agent(folder, tmp_path):
    (logged,) = launch.results(an_agent, tmp_path, folder, ranks=1)
    assert (logged["train/episode/turns"], logged["train/episode/branches"]) == (2, 1)
    assert logged["train/rewards/agent"] > 0 and logged["train/sampler/gap"] < 1e-3


@pytest.mark.parametrize("setting", ["engine_kwargs", "sampling_kwargs"])
def test_an_unknown_setting_is_an_error(folder, setting):
    with pytest.raises(ValueError, match=f"{setting} has no_such_thing"):
        tracking.train(folder, VLLMRollout(**{setting: {"no_such_thing": 1}}))


def test_a_short_max_model_len_is_refused_before_the_engine_starts(folder):
    rollout = VLLMRollout(engine_kwargs={"max_model_len": 16})
    with pytest.raises(EngineError, match="max_model_len is 16"):
        harness.fit(folder, rollout=rollout)
    assert rollout.llm is None
