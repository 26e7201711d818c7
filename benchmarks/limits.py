"""Rates that no loader is involved in, to show how much room is left. Each is in samples per second."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, NamedTuple

import numpy as np
import torch

from benchmarks.consumer import consumer_for, size_of, synchronize, to_device

_BUFFER = 128 * 2**20  # well past the processor's caches


class Limit(NamedTuple):
    title: str
    measure: Callable  # (job, seconds) -> samples per second


def _plain_copy(job, seconds):
    """One memcpy of each sample into memory that is already mapped, on as many cores as there are workers."""
    cores = min(max(job.workers, 1), len(os.sched_getaffinity(0)))
    sample_bytes = size_of(job.first_batch()) // job.batch_size

    def copy(_):
        source, target = np.ones((2, _BUFFER // sample_bytes, sample_bytes), np.uint8)

        def one_pass():
            for to, sample in zip(target, source):
                np.copyto(to, sample)

        return len(source) * _calls_per_second(one_pass, seconds)

    with ThreadPoolExecutor(cores) as pool:
        return sum(pool.map(copy, range(cores)))


def _gather(job, seconds):
    def epoch():
        for indices in torch.randperm(len(job.dataset)).split(job.batch_size):
            for tensor in job.dataset.tensors:
                tensor.index_select(0, indices)

    return len(job.dataset) * _calls_per_second(epoch, seconds)


def _link(job, seconds):
    pinned = torch.ones(_BUFFER, dtype=torch.uint8).pin_memory()
    copies = _calls_per_second(lambda: pinned.to(job.device), seconds, job.device)
    return copies * _BUFFER / size_of(job.first_batch()) * job.batch_size


def _resident(job, seconds):
    step, batch = consumer_for(job), to_device(job.first_batch(), job.device)
    return job.batch_size * _calls_per_second(lambda: step(batch), seconds, job.device)


def _calls_per_second(work, seconds, device=None):
    for _ in range(3):
        work()
    synchronize(device)
    calls, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        work()
        calls += 1
    synchronize(device)
    return calls / (time.perf_counter() - began)


COPY = Limit("plain copy", _plain_copy)
GATHER = Limit("indexing by hand", _gather)
LINK = Limit("the link", _link)
RESIDENT = Limit("batch already there", _resident)
