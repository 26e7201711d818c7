"""What is loaded, and with which arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Callable

import numpy as np
from torch.utils.data import Dataset

from benchmarks import data, limits


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    dataset: Callable[[], Dataset]
    batch_size: int | None
    collate: Callable[[], Callable] | None = None  # makes the collate_fn
    shuffle: bool = True
    workers: int = 2
    start_method: str | None = None
    # Time whole epochs, each on a new loader with start-up and shutdown, rather than the steady rate.
    whole_epochs: bool = False
    keeps_batches: bool = False
    trains: bool = False
    to_accelerator: bool = False
    limit: limits.Limit | None = None
    needs: tuple[str, ...] = ()  # optional packages


def _images(batches, batch_size, kind=data.Images, **options):
    return {"dataset": partial(kind, batches * batch_size, **options), "batch_size": batch_size}


_thumbnails = partial(_images, side=32)
_TOKENS = {"dataset": partial(data.Tokens, 8192 * 32), "batch_size": 32}
_UNBATCHED = {"dataset": partial(data.Images, 100_000, side=32), "batch_size": None}

TARGETS = [
    Workload("images-float32", "float32 images, 77 MB a batch", **_images(1000, 128), limit=limits.COPY),
    Workload("images-uint8", "uint8 images, 39 MB a batch", **_images(1000, 256, dtype=np.uint8), limit=limits.COPY),
    Workload("tokens", "Token dicts, 32 x 512", **_TOKENS),
    Workload(
        "detection",
        "Detection, 16 ragged images",
        partial(data.Detection, 4000 * 16),
        16,
        collate=lambda: data.unzip,
        limit=limits.COPY,
    ),
    Workload("rows", "TensorDataset, 1,024 rows", partial(data.rows, 1024 * 1024), 1024, limit=limits.GATHER),
    Workload("jpeg", "JPEGs, decoded and resized", partial(data.Jpegs, 1000 * 32), 32, needs=("PIL",)),
]

NEVER_SLOWER = [
    Workload("no-workers-images", "No workers: float32 images", **_images(1000, 128), workers=0),
    Workload("no-workers-tokens", "No workers: token dicts", **_TOKENS, workers=0),
    Workload("no-workers-batch-1", "No workers: batch size 1", **_thumbnails(100_000, 1), workers=0),
    Workload("no-workers-unbatched", "No workers: `batch_size=None`", **_UNBATCHED, workers=0),
    Workload("batch-1", "Batch size 1", **_thumbnails(100_000, 1)),
    Workload("unbatched", "`batch_size=None`", **_UNBATCHED),
    Workload("fresh-images", "Images made for each sample", **_images(1000, 64, data.NormalisedImages)),
    Workload("short-epoch", "A 20-batch epoch, fresh workers", **_thumbnails(20, 8), whole_epochs=True),
    Workload("spawn", "A 20-batch epoch under spawn", **_thumbnails(20, 8), whole_epochs=True, start_method="spawn"),
    Workload("iterable", "An iterable dataset", lambda: data.Stream(data.Tokens(8192 * 32)), 32, shuffle=False),
    Workload("strings", "Strings", partial(data.Sentences, 8192 * 32), 32),
    Workload(
        "hugging-face",
        "Hugging Face rows, padding collator",
        partial(data.hugging_face_rows, 512 * 32),
        32,
        collate=data.padding_collator,
        needs=("datasets", "transformers"),
    ),
    Workload("varying", "Batches of 0.26 to 26 MB", partial(data.Clips, 80, 16), 16, shuffle=False, whole_epochs=True),
    Workload("huge-batch", "Five batches of 1 GB", **_images(5, 1664), whole_epochs=True),
    Workload(
        "keep-all", "A list that keeps 200 batches", **_thumbnails(200, 256), whole_epochs=True, keeps_batches=True
    ),
]

# The first is the base that the others are compared with.
SCALING = [
    Workload("scale-base", "Base", **_thumbnails(2000, 64)),
    Workload("scale-dataset", "10x the dataset", **_thumbnails(20_000, 64)),
    Workload("scale-batch", "10x the batch", **_thumbnails(200, 640)),
    Workload("scale-workers", "10x the workers", **_thumbnails(2000, 64), workers=20),
]

MEMORY = [Workload("fifty-epochs", "uint8 images, fresh workers", **_images(8, 256, dtype=np.uint8), whole_epochs=True)]

ACCELERATOR = [
    *(replace(w, name=f"gpu-{w.name}", workers=12, to_accelerator=True, limit=limits.LINK) for w in TARGETS),
    Workload(
        "gpu-resnet",
        "ResNet-18 training, bf16",
        **_images(1000, 256),
        workers=12,
        to_accelerator=True,
        trains=True,
        limit=limits.RESIDENT,
        needs=("transformers",),
    ),
]

GROUPS = {
    "targets": TARGETS,
    "never-slower": NEVER_SLOWER,
    "scaling": SCALING,
    "memory": MEMORY,
    "gpu": ACCELERATOR,
}
