"""The doctor answers whatever torch does, and its text says the same as its JSON."""

import os
import re

import pytest

from tests.support import python
from tests.vendors.fakes import RELEASE

# Loads plugins as torch does, without the seconds that the real one takes.
AUTOLOADING_TORCH = """
    from importlib import metadata
    __version__ = "2.7.1"
    for distribution in metadata.distributions():
        for entry in distribution.entry_points:
            if entry.group == "torch.backends":
                entry.load()()
"""
HANG_IN_NATIVE_CODE = "import ctypes\nctypes.PyDLL(None).sleep(600)"


def fake_torch(clinic, source):
    clinic.write("torch/__init__.py", source)


@pytest.mark.parametrize(
    ("source", "evidence"),
    [
        ("raise OSError('libtorch_cpu.so: undefined symbol')", "raised OSError: libtorch_cpu.so: undefined symbol"),
        ("import ctypes\nctypes.string_at(0)", "crashed with SIGSEGV at "),
        ("import os\nos.write(2, b'\\xff bad driver\\n')\nos.abort()", "SIGABRT at .*__init__.py:3, .* bad driver"),
        ("import os\nos.kill(os.getpid(), 9)", "crashed with SIGKILL"),
        ("import os\nos._exit(0)", "ended the process with status 0"),
        ("raise SystemExit(3)", "raised SystemExit: 3"),
    ],
)
def test_torch_broken(clinic, monkeypatch, source, evidence):
    fake_torch(clinic, source)
    monkeypatch.setenv("DEVLOADER_SIMULATE", "npu")
    monkeypatch.setenv("DEVLOADER_VENDOR", "ascend")
    found = clinic.findings()
    assert re.search(evidence, found["torch-broken"])
    assert "See version-shadowed" in found["torch-broken"]
    assert "'ascend'" in found["bad-setting"]


def test_an_installed_torch_that_is_broken_is_not_called_shadowed(clinic):
    clinic.write("sitecustomize.py", "import sys; sys.modules['torch._C'] = None")
    found = clinic.findings()
    assert list(found) == ["torch-broken"]
    assert "install it again" in found["torch-broken"]


def test_a_file_that_hides_a_standard_module_is_not_taken_for_a_missing_torch(clinic):
    clinic.write("json.py", "raise SystemExit(3)")
    found = clinic.findings()["torch-broken"]
    assert "named like a standard module" in found
    assert "Install torch" not in found


def test_it_answers_on_a_terminal_that_lacks_the_characters_of_an_error(clinic):
    fake_torch(clinic, r"raise OSError('\u9a71\u52a8 \x1b[2J')")
    result = python("-m", "devloader", "doctor", "--timeout", "90", env={"PYTHONIOENCODING": "ascii"})
    assert r"raised OSError: \u9a71\u52a8 \x1b[2J" in result.stdout


def test_a_torch_that_hangs_is_found_and_nothing_is_left_running(clinic):
    ends = clinic.root / "ends"
    os.mkfifo(ends)
    # Each process holds the pipe open for as long as it lives.
    pipe = os.open(ends, os.O_RDONLY | os.O_NONBLOCK)
    fake_torch(clinic, f"import os\nheld = open({str(ends)!r}, 'w')\nos.fork()\n{HANG_IN_NATIVE_CODE}")
    clinic.tool("nvidia-smi", f"exec 3>'{ends}'; sleep 600")
    found = clinic.findings("--timeout", "3")
    assert re.search(r"did not finish within 3 s at .*__init__.py:5.*--timeout", found["torch-broken"])
    os.set_blocking(pipe, True)
    with open(pipe) as closed:
        assert closed.read() == ""


@pytest.mark.parametrize(
    ("source", "options", "evidence"),
    [
        ("import os\nos.abort()", (), "crashed with SIGABRT"),
        (HANG_IN_NATIVE_CODE, ("--timeout", "3"), "did not finish"),
    ],
    ids=["crash", "hang"],
)
def test_a_plugin_that_stops_the_import_is_blamed_and_torch_is_not(clinic, source, options, evidence):
    fake_torch(clinic, AUTOLOADING_TORCH)
    clinic.plugin("torch_npu", "2.6.0", source, autoloads=True)
    found = clinic.findings(*options)
    assert "torch-broken" not in found
    assert f"importing torch_npu {evidence}" in found["plugin-broken"]
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in found["plugin-broken"]
    assert "made for torch 2.6.0, but torch is 2.7.1" in found["plugin-mismatch"]


def test_a_plugin_that_devloader_does_not_know_is_blamed_too(clinic):
    fake_torch(clinic, AUTOLOADING_TORCH)
    clinic.plugin("torch_acme", "1.0", "raise ImportError('no driver')", autoloads=True)
    assert re.search("no driver.*uninstall torch_acme", clinic.findings()["plugin-broken"])


@pytest.mark.parametrize("simulate", ["", "npu"])
def test_the_command_itself_imports_no_torch(clinic, simulate):
    fake_torch(clinic, "import os; os.abort()")
    result = python("-m", "devloader", "doctor", env={"DEVLOADER_SIMULATE": simulate})
    assert (result.returncode, result.stderr) == (1, "")
    assert "torch-broken: `import torch` crashed with SIGABRT" in result.stdout
    assert re.search(r"^npu +\? +not checked", result.stdout, re.MULTILINE)


def test_the_text_on_a_simulated_device(clinic, monkeypatch):
    monkeypatch.setenv("DEVLOADER_SIMULATE", "npu")
    monkeypatch.setenv("MY_TOKEN", "secret")
    status, text = clinic.run()
    assert status == 0, text
    for line in (
        rf"torch +{RELEASE[0]}\.{RELEASE[1]}",
        "Variables +DEVLOADER_SIMULATE='npu'$",
        "npu +usable +torch_npu sees",
        "mlu +no +torch_mlu is not installed",
        r"Device +npu \(simulated\)",
        r"Pinning +npu \(simulated\)",
        r"Check +passed \(simulated\): .*were pinned, went to npu:0 and back",
        "No problems found.",
    ):
        assert re.search(f"^{line}", text, re.MULTILINE), text
    assert "secret" not in text


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_timeout_is_refused(clinic, value):
    with pytest.raises(SystemExit, match="2"):
        clinic.run("--timeout", value)
    assert repr(value) in clinic.capsys.readouterr().err
