"""Every test here runs in a new process and session, in an empty directory, and fails if it leaves anything behind.

So a test may set limits, signal its own process group, or crash. Its parameters must be picklable, and it takes no
fixtures.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from devloader.settings import VARIABLES
from tests.faults import zygote
from tests.faults.leftovers import kill_session
from tests.support import ROOT

_ZYGOTE = pytest.StashKey[subprocess.Popen]()


def _zygote(config):
    if _ZYGOTE not in config.stash or config.stash[_ZYGOTE].poll() is not None:
        environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        environment["EXCEPTIONGROUP_NO_PATCH"] = "1"  # or pytest would lend an old Python the printing of notes
        config.stash[_ZYGOTE] = process = subprocess.Popen(
            [sys.executable, "-m", zygote.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env={**environment, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        )
        config.add_cleanup(process.communicate)
    return config.stash[_ZYGOTE]


def _hung_seconds(item):
    return 900 if item.get_closest_marker("slow") else 100


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(_hung_seconds(item) + 20))  # the test's process shows its stacks first


def pytest_pyfunc_call(pyfuncitem):
    if sys.platform != "linux":
        pytest.skip("these faults are Linux's")
    server = _zygote(pyfuncitem.config)
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    with tempfile.TemporaryDirectory() as directory:  # pytest's own are too long to hold a socket
        pickle.dump((pyfuncitem.function, parameters, directory, _hung_seconds(pyfuncitem)), server.stdin)
        server.stdin.flush()
        session = pickle.load(server.stdout)
        try:
            status = pickle.load(server.stdout)
        except BaseException:  # out of time, or Ctrl-C
            kill_session(session)
            server.kill()
            server.wait()
            raise
        kill_session(session)
        output = Path(directory, zygote.OUTPUT).read_text(errors="replace")
    if status == zygote.SKIPPED:
        pytest.skip(output)
    if status != 0:
        pytest.fail(f"{output}\nThe test's process ended with status {status}.", pytrace=False)
    return True
