"""`sampler/gap` of a real model in bf16: with rounded logits, with float32 logits, and with routing replayed."""

import argparse
import json
import zlib
from pathlib import Path

import lightning as L
from measure import QUIET, apart, print_row

from lightning_grpo import GRPOModule, Paths, PromptDataModule, Sampling

CASES = {
    "bf16 logits": {"paths": Paths(head="logits")},
    "float32 logits": {},
    "top_p": {},
    "replay_routing": {"replay_routing": True},
}


def arbitrary(completion: str) -> float:
    """Differs within a group, so that every completion is trained on."""
    return zlib.crc32(completion.encode()) / 2**32


def measured(case: str, rows: list[dict], options: argparse.Namespace) -> list[str]:
    from routed import Watch

    module = GRPOModule(
        options.model,
        rewards=[arbitrary],
        model_kwargs={"dtype": "bfloat16"},
        lora={"r": 8, "target_modules": ["q_proj", "v_proj"]},
        sampling=Sampling(4, options.new_tokens, top_p=0.9 if case == "top_p" else 1.0),
        seed=0,
        **CASES[case],
    )
    watch = Watch()
    settings = dict(accelerator=options.device, devices=1, precision="bf16-mixed", max_steps=1, **QUIET)
    trainer = L.Trainer(callbacks=[watch] if module.replay_routing else [], **settings)
    trainer.fit(module, PromptDataModule(rows, batch_size=len(rows), shuffle=False))
    logged = {name.removeprefix("train/"): value for name, value in module.logged.items()}
    gap = f"{logged['sampler/gap']:.4f}", f"{logged['sampler/weight_max']:.2f}"
    seconds = (f"{logged[f'time/{phase}']:.0f}" for phase in ("rollout", "update"))
    routed = f"{watch.differently} of {watch.tokens}; without replay {watch.without_replay}" if watch.tokens else ""
    return [*gap, *seconds, routed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON lines with a column named question, such as GSM8K's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:3])
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    lines = options.questions.read_text().splitlines()[: options.prompts]
    rows = [{"prompt": json.loads(line)["question"]} for line in lines]

    columns = "sampler/gap", "largest weight", "generation, s", "update, s", "tokens routed differently"
    print_row(options.model, *columns, header=True)
    for case in options.cases:
        print_row(case, *apart(measured, case, rows, options))


if __name__ == "__main__":
    main()
