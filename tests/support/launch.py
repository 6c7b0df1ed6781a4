"""Starts a function of a test file as the ranks of a real gloo group on 127.0.0.1."""

import importlib.util
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import torch

SUPPORT = Path(__file__).parent
PRELOADED = ["harness", "launch"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(file, name, arguments, environment, folder):
    os.environ.update(environment)
    os.chdir(folder)
    with open(f"rank-{environment['RANK']}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    spec = importlib.util.spec_from_file_location("job", file)
    spec.loader.exec_module(job := importlib.util.module_from_spec(spec))
    torch.save(getattr(job, name)(*arguments), f"rank-{environment['RANK']}.pt")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    sys.stdout.flush()


def start(function, folder, *arguments, ranks=2, nodes=1, timeout=240):
    """Returns each rank's exit code and output. The ranks fork from a server that has done the slow imports."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(SUPPORT), str(SUPPORT.parents[1]), *inherited]))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    port, local = free_port(), ranks // nodes
    processes = []
    for rank in range(ranks):
        place = dict(RANK=rank, LOCAL_RANK=rank % local, NODE_RANK=rank // local, WORLD_SIZE=ranks, MASTER_PORT=port)
        environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", **{key: str(value) for key, value in place.items()}}
        job = function.__code__.co_filename, function.__name__, arguments, environment, str(folder)
        processes.append(context.Process(target=_rank, args=job))
        processes[-1].start()
    deadline = time.monotonic() + timeout
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    logs = [Path(folder, f"rank-{rank}.log").read_text() for rank in range(ranks)]
    assert None not in codes, f"a rank hangs: {codes}\n{logs[0][-3000:]}\n{logs[-1][-3000:]}"
    return codes, logs


def results(function, folder, *arguments, **options):
    codes, logs = start(function, folder, *arguments, **options)
    assert not any(codes), "\n".join(log[-5000:] for log in logs)
    return [torch.load(Path(folder, f"rank-{rank}.pt"), weights_only=False) for rank in range(len(codes))]


def spread(strategy, ranks=2, nodes=1):
    """The Trainer's arguments for "ddp", "fsdp" or "single"."""
    from lightning.pytorch.strategies import ModelParallelStrategy

    if strategy == "single":
        return {}
    if strategy == "fsdp":
        strategy = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
    return dict(strategy=strategy, devices=ranks // nodes, num_nodes=nodes)
