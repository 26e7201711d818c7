"""The package, built and installed as a user would, and run away from the checkout."""

import os
import shutil
import subprocess
import zipfile

import pytest

from tests.support import ROOT, output_of, python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def pip(*arguments):
    result = python("-m", "pip", "--disable-pip-version-check", *arguments, "--no-deps", timeout=500)
    assert result.returncode == 0, result.stdout + result.stderr


def git(*arguments, cwd):
    return subprocess.run(["git", *arguments], cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, less what git ignores, committed to a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    for name in git("ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git("init", cwd=folder)
    git("add", ".", cwd=folder)
    git("-c", "user.name=devloader", "-c", "user.email=", "commit", "--no-verify", "-m", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, repository)
    [built] = folder.glob("devloader-*-py3-none-any.whl")
    return built


def test_wheel_holds_the_package_and_nothing_else(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == set(git("ls-files", "devloader", cwd=repository).split())
    assert "devloader/py.typed" in shipped


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_works_outside_the_checkout(repository, wheel, source, tmp_path):
    site = tmp_path / "site"
    pip("install", "--target", site, wheel if source == "wheel" else f"git+{repository.as_uri()}")
    code = """
        from importlib import metadata
        import devloader

        print(devloader.__file__)
        print([batch.tolist() for batch in devloader.DataLoader(range(4), 2, num_workers=1, pin_memory=True)])
        print(sorted(need.split(";")[0] for need in metadata.requires("devloader") if "extra" not in need))
    """
    options = {"env": {"PYTHONPATH": os.fspath(site)}, "cwd": tmp_path}
    assert output_of(code, **options).splitlines() == [
        os.fspath(site / "devloader" / "__init__.py"),
        "[[0, 1], [2, 3]]",
        "['packaging', 'tomli', 'torch>=2.0']",
    ]
    assert (site / "devloader" / "py.typed").exists()
    assert "doctor" in python(site / "bin" / "devloader", "--help", **options).stdout
