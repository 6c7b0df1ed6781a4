"""A language model as the judge, through OpenAI's API. Needs `pip install openai`. Run: python examples/judge.py

Set OPENAI_API_KEY, and OPENAI_BASE_URL for any other server that speaks that API.
"""

import json
import re

import lightning as L
import openai

from lightning_grpo import GRPOModule, PromptDataModule, Sampling

RUBRIC = (
    "You get a question and a reply, as JSON. Rate how well the reply answers it, from 0 to 10. Write only that number."
)
# The trainer tries again after a 429 or a reply without a rating. A call that fails six times costs its completion.
PATIENCE = dict(reward_retries=5, reward_timeout=60, reward_calls_per_second=50, reward_on_failure="drop")


class Judge:
    def __init__(self, model: str = "gpt-5-mini") -> None:
        self.client, self.model = openai.AsyncOpenAI(max_retries=0), model

    async def __call__(self, prompt: list[dict], completion: str) -> float:
        case = json.dumps({"question": prompt[-1]["content"], "reply": completion})  # quoted, the reply stays data
        messages = [{"role": "system", "content": RUBRIC}, {"role": "user", "content": case}]
        verdict = (await self.client.chat.completions.create(model=self.model, messages=messages)).choices[0].message
        if not (rating := re.fullmatch(r"\s*(10|\d)\.?\s*", verdict.content or "")):
            raise ValueError(f"The judge gave no rating: {verdict.content!r}")
        return int(rating[1]) / 10


if __name__ == "__main__":
    module = GRPOModule(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        rewards=[Judge()],
        lora={"r": 16, "target_modules": "all-linear"},
        sampling=Sampling(num_generations=8, max_new_tokens=32),
        learning_rate=3e-4,
        max_staleness=1,  # the update goes on while the judge thinks
        **PATIENCE,
    )
    data = PromptDataModule("examples/arithmetic.jsonl", batch_size=4, chat=True)
    L.Trainer(max_steps=20, gradient_clip_val=1.0, log_every_n_steps=1).fit(module, data)
