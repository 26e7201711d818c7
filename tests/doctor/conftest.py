import json
import os
import textwrap

import pytest

from devloader import cli
from devloader.vendors.registry import BACKENDS


class Clinic:
    """A folder of packages and tools that the doctor's probe finds ahead of the real ones."""

    def __init__(self, root, capsys):
        self.root = root
        self.capsys = capsys

    def write(self, name, source):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def tool(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def record(self, distribution, version):
        """What pip knows of a package."""
        folder = f"{distribution.replace('-', '_')}-{version}.dist-info"
        self.write(f"{folder}/METADATA", f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
        return folder

    def plugin(self, module, version, source, autoloads=False):
        self.write(f"{module}.py", f"{textwrap.dedent(source)}\ndef start(): pass\n")
        folder = self.record(module, version)
        if autoloads:
            self.write(f"{folder}/entry_points.txt", f"[torch.backends]\n{module} = {module}:start\n")

    def alter_torch(self, source):
        self.write("sitecustomize.py", f"import torch, warnings\n{textwrap.dedent(source)}")

    def run(self, *options):
        status = cli.main(["doctor", "--timeout", "90", *options])
        return status, self.capsys.readouterr().out

    def report(self, *options):
        status, output = self.run("--json", *options)
        report = json.loads(output)
        assert status == (1 if report["findings"] else 0)
        return report

    def findings(self, *options):
        """By code, the message and the fix."""
        found = {}
        for finding in self.report(*options)["findings"]:
            found[finding["code"]] = f"{found.get(finding['code'], '')}{finding['message']} {finding['fix']} "
        return found


@pytest.fixture
def clinic(tmp_path, monkeypatch, capsys):
    if any(backend.hardware() for backend in BACKENDS):
        pytest.skip("these tests supply the hardware themselves")
    for name in ["TORCH_DEVICE_BACKEND_AUTOLOAD", *(name for backend in BACKENDS for name in backend.visibility)]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep if os.environ.get("PYTHONPATH") else None)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return Clinic(tmp_path, capsys)
