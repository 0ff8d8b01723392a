"""The little that training and embedding need to know about other processes."""

import os

import torch
import torch.distributed as dist
from torch import Tensor


def get_rank_and_world_size() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def join_processes(device: torch.device) -> None:
    """Join the other processes, if ``torchrun`` started this one."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def gather(shard: Tensor) -> Tensor:
    """Every process's rows in order of rank.

    Each process computes the same loss on the result and keeps the gradient of its local rows, scaled up to undo the
    averaging over processes that follows.
    """
    rank, size = get_rank_and_world_size()
    if size == 1:
        return shard
    local = shard.contiguous().view_as(shard)
    shards = [torch.empty_like(local) for _ in range(size)]
    dist.all_gather(shards, local.detach())
    if local.requires_grad:
        local.register_hook(lambda gradient: gradient * size)
    shards[rank] = local
    return torch.cat(shards)
