"""What a run's results say about its model, for the report and the model card."""

from peft import PeftModel

from lightning_grpo.model.anatomy import tower_of
from lightning_grpo.plugin.results import Results
from lightning_grpo.policy.policy import Policy
from lightning_grpo.reporting.model_card import CardFacts, render_card


def gain_sentence(results: Results) -> str | None:
    """How the held-out reward has changed since the first validation. None until there are two to compare."""
    first = results.first_validation
    latest = results.validation
    if first is None or latest is None:
        return None
    gain = latest.gain_since(first, "reward")
    if gain is None:
        return None
    return (
        f"From step {first.step} to step {latest.step}, the held-out reward changed by {gain}. "
        f"It rose on {gain.won} of {gain.prompts} prompts, and fell on {gain.lost}."
    )


def model_card(policy: Policy, merge: bool, steps: int, rewards: list[str], results: Results) -> str:
    base = policy.network.base
    gain = gain_sentence(results)
    validations = [results.validation] if gain is None else [results.first_validation, results.validation]
    facts = CardFacts(
        base=str(base.name_or_path),
        is_adapter=isinstance(policy.model, PeftModel) and not merge,
        takes_images=bool(tower_of(base)),
        steps=steps,
        rewards=rewards,
        settings=results.settings,
        scores={validation.step: validation.by_prompt for validation in validations if validation is not None},
        gain=gain,
    )
    return render_card(facts)
