"""Scores groups of given texts without a model, and watches processes end."""

import time
from contextlib import suppress

import psutil

from lightning_grpo.records import Completion, Group, Prompt, Row
from lightning_grpo.rewards.scorer import Scoring, TrainerState


def group_of(*texts, where="row 1", **columns):
    completions = [Completion([5 + n], [-1.0], False, text=text) for n, text in enumerate(texts)]
    return Group(Prompt(Row(where, "w10", columns), [10]), completions)


def score(scorer, *groups):
    """Fills in the groups' scores, and returns the calls."""
    return Scoring(scorer, TrainerState(global_step=7), False).finish(list(groups), lambda: None)


def ends(process):
    """Whether a psutil process is gone within a minute. An orphan may stay a zombie, where nothing reaps it."""
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                process.kill()
                return False
            time.sleep(0.02)
    return True
