"""The processes that `torchrun` starts. Without it there is one, and all of this does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The others wait while the first rank solves a data set.
_PATIENCE = timedelta(hours=12)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rank() -> int:
    """Returns this process's index among the ranks on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def device() -> torch.device:
    return torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def forked_random() -> AbstractContextManager[None]:
    """Puts back the generators of the CPU and of this rank's GPU afterwards, and starts no other GPU."""
    return torch.random.fork_rng(devices=[device()] if device().type == "cuda" else [])


@contextmanager
def joined(backend: str | None = None) -> Iterator[None]:
    """Joins the other ranks, unless there are none or the caller already has."""
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        yield
        return
    backend = backend or ("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    if "nccl" in backend:
        torch.cuda.set_device(device())
    dist.init_process_group(backend, timeout=_PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_first(work: Callable[[], object]) -> None:
    """The first rank does the work, such as writing a file that all will read, and the others wait for it."""
    if rank() == 0:
        work()
    if count() > 1:
        dist.barrier()


def share(batch: Tensor) -> Tensor:
    """This rank's rows. Every rank draws the same batch, so the gradient does not depend on how many there are."""
    if len(batch) % count():
        raise ValueError(f"a batch of {len(batch)} does not divide among {count()} ranks")
    return batch[rank() :: count()]


def gathered(value: Any) -> list[Any]:
    """Every rank's value, in their order."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values
