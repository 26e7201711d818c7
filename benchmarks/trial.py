"""One measurement of one loader on one workload."""

from __future__ import annotations

import gc
import importlib
import itertools
import statistics
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import devloader
from benchmarks.consumer import consumer_for, fingerprint, size_of, synchronize
from benchmarks.job import PREFETCH, Job
from benchmarks.loaders import data_loader
from benchmarks.processes import cpu_seconds, isolated, memory_in_use

_FINGERPRINTED = 2  # batches that are compared in full
_DIGESTED = 500  # batches that are compared by what the consumer read


@dataclass(frozen=True)
class Trial:
    rate: float  # samples per second
    first_batch: float  # seconds from before the loader is made
    cpu: float  # CPU seconds a sample
    digests: list
    # Only a thorough trial has these.
    fingerprints: list
    peak_memory: int | None = None


def run_trial(workload, loader, seconds, read_all, thorough):
    """A thorough trial also takes fingerprints and the peak memory, while the clock is stopped."""

    def measure(watch_memory):
        importlib.import_module(loader.module)
        job = Job(workload)
        consume = consumer_for(job, read_all)
        synchronize(job.device)  # starts the device
        gc.collect()
        baseline = memory_in_use() if thorough else None
        timed = _whole_epochs if workload.whole_epochs else _steady
        return timed(job, loader, consume, seconds, (lambda: watch_memory(baseline)) if thorough else None)

    trial, peak = isolated(measure, seconds)
    return replace(trial, peak_memory=peak)


def _steady(job, loader, consume, seconds, watch_memory):
    workers = max(job.workers, 1)
    digests, fingerprints = [], []

    def take(batches, at_least, seconds):
        began = time.perf_counter()
        for taken, batch in enumerate(batches, 1):
            digests.append(consume(batch))
            # Workers finish in waves, so only whole waves are counted.
            if taken % workers == 0 and taken >= at_least and time.perf_counter() - began >= seconds:
                break
        synchronize(job.device)
        return taken * (job.batch_size or 1), time.perf_counter() - began

    began = time.perf_counter()
    with loader.open(job) as batches:
        for position in range(_FINGERPRINTED):
            batch = next(batches)
            digests.append(consume(batch))
            if position == 0:
                synchronize(job.device)
                first_batch = time.perf_counter() - began
            if watch_memory:
                fingerprints.append(fingerprint(batch))
            del batch

        # The warm-up uses up what was prefetched meanwhile, and lets a pool touch each of its buffers.
        take(batches, (PREFETCH + 1) * workers, seconds / 5)
        cpu_before = cpu_seconds()
        samples, elapsed = take(batches, 4 * workers, seconds)
        cpu = cpu_seconds() - cpu_before

        del digests[_DIGESTED:]
        if watch_memory:
            watch_memory()
            # Slowly, so that every queue fills, as it does behind a training step.
            for batch in itertools.islice(batches, 3):
                consume(batch)
                time.sleep(0.08)
            del batch
    return Trial(samples / elapsed, first_batch, cpu / samples, digests, fingerprints)


def _whole_epochs(job, loader, consume, seconds, watch_memory):
    def epoch(consume):
        began, first_batch, read, kept = time.perf_counter(), None, [], []
        with loader.open(job) as batches:
            for batch in batches:
                read.append(consume(batch))
                first_batch = first_batch or time.perf_counter() - began
                if job.workload.keeps_batches:
                    kept.append(batch)
        # Kept batches are read again: they must not have changed.
        return first_batch, read + [consume(batch) for batch in kept]

    epochs, cpu_before, began = [], cpu_seconds(), time.perf_counter()
    while not epochs or time.perf_counter() - began < seconds:
        epochs.append(epoch(consume))
    elapsed, cpu = time.perf_counter() - began, cpu_seconds() - cpu_before

    fingerprints = []
    if watch_memory:

        def inspect(batch):
            if not fingerprints:
                fingerprints.append(fingerprint(batch))
            consume(batch)

        watch_memory()
        epoch(inspect)
    samples = len(epochs) * len(job.dataset)
    first_batch = statistics.median(first for first, _ in epochs)
    return Trial(samples / elapsed, first_batch, cpu / samples, epochs[-1][1], fingerprints)


def run_limit(workload, seconds):
    return isolated(lambda _: workload.limit.measure(Job(workload), seconds), seconds)[0]


class Footprint(NamedTuple):
    """In bytes, above what the process used before the loader was made."""

    in_flight: int  # the batches that workers prefetch, and the one in the loop
    by_epoch: list
    afterwards: int


def run_footprint(workload, epochs=50):
    def measure(_):
        cls, job = devloader.DataLoader, Job(workload)
        consume = consumer_for(job)
        gc.collect()
        baseline, by_epoch = memory_in_use(), []
        loader = data_loader(cls, job)
        for _ in range(epochs):
            for position, batch in enumerate(loader):
                consume(batch)
                if position == len(loader) - PREFETCH * job.workers - 1:
                    time.sleep(0.05)  # the last moment at which the workers have their full share of tasks
                    by_epoch.append(memory_in_use() - baseline)
        in_flight = (PREFETCH * job.workers + 1) * size_of(batch)
        del loader, batch
        return Footprint(in_flight, by_epoch, memory_in_use() - baseline)

    return isolated(measure, epochs)[0]
