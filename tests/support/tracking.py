"""Trains through an engine with large steps, and measures how far the engine's log-probs are from the policy's."""

from functools import partial

import dense
import filtered
import harness
import torch
import transformers
from peft import LoraConfig, get_peft_model
from pictures import inputs_from, picture_rows
from tiny_models import build, tiny_config
from tiny_vlms import FAMILIES

from lightning_grpo import PromptDataModule, Sampling

TEMPERATURE = 0.7
LORA = dict(r=8, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"])
# vLLM's CPU kernels take no head smaller than 32.
SHAPE = dict(num_hidden_layers=4, head_dim=32, hidden_size=128, intermediate_size=128, max_position_embeddings=512)
ENGINE = dict(dtype="float32", enforce_eager=True, kv_cache_memory_bytes=64 << 20, max_model_len=512)
LONG_PROMPTS = harness.rows(150, 9)  # the prefix cache holds blocks of 128 tokens


def save_text_model(folder):
    return harness.save_tiny(folder, tie_word_embeddings=True, **SHAPE)


def save_vlm(folder):
    processor, config, placeholder = FAMILIES["idefics3"]("idefics3")
    config["text_config"] = tiny_config("llama", **SHAPE)
    config["vision_config"] = config["vision_config"] | dict(hidden_size=64)
    build(transformers.Idefics3ForConditionalGeneration, transformers.Idefics3Config(**config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder), picture_rows(placeholder)


def train(folder, rollout, rows=LONG_PROMPTS, steps=3, trainer=None, batch_size=None, **arguments):
    settings = dict(
        sampling=Sampling(num_generations=4, max_new_tokens=8, temperature=TEMPERATURE),
        optimizer=partial(torch.optim.Adam, lr=0.01),
        trainer={"max_steps": steps, **(trainer or {})},
    )
    data = PromptDataModule(rows, batch_size=batch_size or len(rows), shuffle=False, chat=False)
    return harness.fit(folder, data, rollout=rollout, **settings | arguments)


def gaps(run, folder, lora=None, rows=None, lag=0):
    """The largest distance in any step, and the last step's from the untrained model, by plain transformers."""
    auto = transformers.AutoModelForImageTextToText if rows else transformers.AutoModelForCausalLM
    untrained = auto.from_pretrained(folder)
    plain = get_peft_model(auto.from_pretrained(folder), LoraConfig(**lora)) if lora else untrained
    inputs = inputs_from(transformers.AutoProcessor.from_pretrained(folder), rows) if rows else None
    # The engine reports the distribution that it drew from, in which the image token has no share.
    banned = [untrained.config.image_token_id] if rows else []

    @torch.no_grad()
    def distance(model, groups):
        lines = harness.lines_of(groups, inputs=inputs)
        sampled = torch.tensor([p for group in groups for completion in group.completions for p in completion.logprobs])
        return float(
            (torch.cat([dense.scores(model, line, TEMPERATURE, banned)[0] for line in lines]) - sampled).abs().max()
        )

    samplers = [run.steps[max(0, n - lag)].weights for n in range(len(run.steps))]
    worst = max(distance(dense.with_weights(plain, samplers[n]), step.groups) for n, step in enumerate(run.steps))
    return worst, distance(untrained, run.steps[-1].groups)


def filtered_errors(folder, rollout, rule, **arguments):
    """The first gradient's error, the gap, and the share of tokens whose count the engine gave."""
    run = train(folder, rollout, steps=1, sampling=Sampling(4, 8, TEMPERATURE, **rule), **arguments)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if arguments.get("lora"):
        plain = dense.with_weights(get_peft_model(plain, LoraConfig(**arguments["lora"])), run.steps[0].weights)
    lines, rule = harness.lines_of(run.groups[0]), rule | {"min_p_first": True}
    counts = torch.tensor([count for group in run.groups[0] for c in group.completions for count in c.kept])
    sizes = torch.cat([filtered.mask_of(filtered.logits_of(plain, x, TEMPERATURE)[0], **rule).sum(1) for x in lines])
    assert torch.equal(counts[counts > 0], sizes[counts > 0])
    error = dense.relative_error(run.steps[0].gradient, filtered.gradient(plain, lines, rule, TEMPERATURE))
    return error, run.logged[0]["train/sampler/gap"], float((counts > 0).float().mean())


def assert_tracks(found):
    worst, from_untrained = found
    print(f"largest gap {worst:.1e}; {from_untrained:.1f} from the untrained model")
    assert worst < 1e-3
    assert from_untrained > 0.3
