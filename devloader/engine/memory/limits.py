"""The limits that a system puts on shared memory, and what to do on meeting one."""

from __future__ import annotations

import errno
import shutil


def fits_in_dev_shm(nbytes: int) -> bool:
    """With room to spare, since others fill it too, and running out there is SIGBUS."""
    try:
        return shutil.disk_usage("/dev/shm").free > nbytes + max(nbytes // 4, 16 << 20)
    except OSError:
        return False


def remedy_for(error: OSError) -> str:
    return {
        errno.EMFILE: "Raise the limit on open files (ulimit -n), or lower num_workers or prefetch_factor.",
        errno.EFBIG: "Raise the limit on file size (ulimit -f), which applies to shared memory, or lower batch_size.",
    }.get(error.errno or 0, "Raise the job's memory or address-space limit (ulimit -v), or lower batch_size.")


def explain_limit(error: OSError, wanted: str) -> OSError:
    return OSError(error.errno, f"{error.strerror}: {wanted}. {remedy_for(error)}")


def explain_no_memory(error: OSError, nbytes: int) -> OSError:
    return explain_limit(error, f"no shared memory for a batch of {nbytes:,} bytes")
