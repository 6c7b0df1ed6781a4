"""Runs arithmetic.yaml and compares the held-out prompts before and after. Further arguments override the YAML."""

import sys

from lightning_grpo.cli import GRPOCommand
from lightning_grpo.command.messages import silence

if __name__ == "__main__":
    silence()
    arguments, sys.argv = (
        ["--config=examples/arithmetic.yaml", "--trainer.num_sanity_val_steps=0", *sys.argv[1:]],
        sys.argv[:1],
    )
    cli = GRPOCommand(arguments, run=False)

    def held_out() -> tuple[float, list[str]]:
        success = cli.trainer.validate(cli.model, cli.datamodule, verbose=False)[0]["val/reward"]
        samples = [(group.prompt.row.prompt, group.completions[0].text) for group in cli.model.groups]
        return success, [f"  {prompt:<16}{completion!r}" for prompt, completion in samples[:5]]

    before, early = held_out()
    cli.trainer.fit(cli.model, cli.datamodule)
    after, late = held_out()
    print("\nBefore:", *early, "After:", *late, sep="\n")
    print(f"\nHeld-out success: {before:.0%} before, {after:.0%} after")
