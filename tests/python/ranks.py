"""Runs a function in two processes, as gloo ranks on the loopback interface."""

import datetime
import os

import torch
import torch.distributed as dist

RANKS = 2


def on_two_ranks(function, folder, *arguments):
    """What `function(rank, *arguments)` returned on each."""
    torch.multiprocessing.spawn(_run, (function, folder, arguments), nprocs=RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def _run(rank, function, folder, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(minutes=5),
    )
    torch.save(function(rank, *arguments), folder / f"{rank}.pt")
    dist.destroy_process_group()
