"""An engine like a server: it samples from its own copy of the weights, with plain torch, and may run in a thread."""

import copy
import random
import threading
import time

import dense
import harness
import torch

from lightning_grpo.rollout import Completion, Rollout


def dawdle(most):
    time.sleep(random.SystemRandom().uniform(0, most))


class Remote(Rollout):
    concurrent = separate_weights = True

    def __init__(self, model, delay=0.0):
        self.model, self.delay = copy.deepcopy(model), delay
        self.busy, self.asked, self.threads = threading.Lock(), [], set()

    def sync(self):
        assert not self.busy.locked(), "two calls overlap"
        self.model = dense.with_weights(self.model, harness.weights_of(self.context.policy.model))

    def generate(self, requests, sampling):
        assert not self.busy.locked(), "two calls overlap"
        with self.busy:
            self.asked += [request.prompt.row.row_id for request in requests]
            self.threads.add(threading.current_thread())
            dawdle(self.delay)
            return [[self.one(request, seed) for seed in request.seeds] for request in requests]

    @torch.no_grad()
    def one(self, request, seed):
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(seed)
        for _ in range(min(1 + seed % 3, request.max_new_tokens)):
            table = self.model(input_ids=torch.tensor([request.ids + ids])).logits[0, -1].log_softmax(0)
            ids.append(int(torch.multinomial(table.exp(), 1, generator=generator)))
            logprobs.append(float(table[ids[-1]]))
        return Completion(ids, logprobs, truncated=False)
