import re
from statistics import fmean

import harness
import pytest
import reasoning_gym
import reasoning_gym_task as example

from lightning_grpo import PromptDataModule


def test_the_reward_is_the_tasks_own_score_and_the_gradient_is_the_dense_one(few_words, train):
    module, data = example.job(few_words)
    rows = [row for row in data.train if 4 <= int(row["entry"]["answer"]) <= 9]
    run = train(module, PromptDataModule(rows, batch_size=4, chat=True, seed=0), num_generations=16)
    scorer = reasoning_gym.get_score_answer_fn("chain_sum")
    for step, groups in enumerate(run.groups):
        lines, scores = [], []
        for group in groups:
            a, sign, b = re.search(r"(\d) ([+-]) (\d)", group.prompt.row.prompt[-1]["content"]).groups()
            entry = {"answer": str(int(a) + int(sign + b))}

            def reward(text, ids, entry=entry):
                return scorer(text.rpartition("w")[2].split(" ")[0] if "w" in text else None, entry)

            scores += [reward(completion.text, completion.ids) for completion in group.completions]
            lines += harness.lines_of([group], reward)
        assert run.logged[step]["train/rewards/score"] == pytest.approx(fmean(scores))
        assert harness.error_of(run, step, lines=lines) < 1e-4


def test_no_held_out_question_is_trained_on(tiny_folder):
    _, data = example.job(tiny_folder)
    data.setup("fit")
    trained, held_out = (
        [row.prompt for batch in loader for row in batch.rows]
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert len(set(held_out)) == 40 and len(set(trained)) == 160
    assert not set(held_out) & set(trained)
