"""vLLM's own NCCL weight-transfer engines, with a gloo broadcast where they need CUDA.

Importing this installs it, in the trainer and, through --worker-extension-cls, in the server.
"""

import dataclasses
from datetime import timedelta

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import nccl_engine


class Extension:
    pass


class Gloo:
    def __init__(self, info, rank):
        store = dist.TCPStore(info.master_address, info.master_port, info.world_size, rank == 0)
        self.group, self.rank = dist.ProcessGroupGloo(store, rank, info.world_size, timedelta(seconds=60)), rank

    def broadcast(self, tensor):
        self.group.broadcast(tensor, 0).wait()
        return tensor

    def destroy(self):
        pass


def produce(iterator, group, **_):
    for _, tensor in iterator:
        group.broadcast(tensor.contiguous())


def consume(iterator, group, post_unpack_func, **_):
    post_unpack_func([(name, group.broadcast(torch.empty(shape, dtype=dtype))) for name, (shape, dtype) in iterator])


nccl_engine.open_trainer_endpoint = lambda info, rank=0: Gloo(info, rank)
nccl_engine.worker_init_process_group = lambda info, _: Gloo(dataclasses.replace(info), info.rank_offset)
nccl_engine.packed_nccl_broadcast_producer = produce
nccl_engine.packed_nccl_broadcast_consumer = consume
torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *_: None
