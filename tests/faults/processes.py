"""Running a piece of a test somewhere else."""

import ctypes
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor


def on_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def in_a_forked_child(function):
    """Starts it, and returns what waits for its success."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()

    def finish():
        child.join()
        assert child.exitcode == 0, f"the forked child ended with status {child.exitcode}"
        child.close()

    return finish


def run_to_exit(program):
    """The status of a copy of this interpreter that runs `program` and then exits the ordinary way."""
    if (pid := os.fork()) == 0:
        try:
            status = program() or 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
            status = 1
        ctypes.pythonapi.Py_Exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
