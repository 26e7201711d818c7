"""Helpers that tests of several parts share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*args, env=None, cwd=ROOT, timeout=100):
    """Run this interpreter on `args`, with `env` added to the environment. Returns the finished process."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )


def output_of(code, **options):
    """What `code` prints in a new interpreter, where it must succeed."""
    result = python("-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
