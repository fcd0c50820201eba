"""Installed without the checkout, it serves. Needs a package index."""

import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support.clients import APIS, generate
from tests.support.engine import words
from tests.support.processes import ROOT
from tests.support.services import require

pytestmark = [pytest.mark.packaging, pytest.mark.xdist_group("packaging"), pytest.mark.timeout(400)]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that nothing left by an earlier build gets in, and none is left here."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "llm_server", folder / "llm_server", ignore=ignore)
    return folder


def wheel(source, folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    (built,) = folder.glob("*.whl")
    files = [path for path in (source / "llm_server").rglob("*") if path.is_file()]
    with zipfile.ZipFile(built) as archive:
        assert {str(path.relative_to(source)) for path in files} <= set(archive.namelist())
    return built


def git_url(source, folder):
    git = [require("git"), "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """An empty venv. The second install keeps the first one's dependencies, and nothing else."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    return folder / "bin"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_serves(make_server, engine, source, programs, tmp_path, cleanup, package):
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    pins = ["--constraint", ROOT / "requirements.txt"]
    run(*pip, "install", "--no-compile", *pins, package(source, tmp_path))
    cleanup.callback(run, *pip, "uninstall", "--yes", "llm-server")
    # With nothing else on PATH, the Redis must come from the install too.
    env = {"PATH": str(programs), "PYTHONPATH": ""}
    server = make_server(engine, env=env, auth_required=True, start=False)
    key = run(programs / "llm-server", "token", "add", "--config", server.config_path).strip()

    server.start(command=[programs / "llm-server", "serve"], cwd=tmp_path)

    assert [generate(server, api, key=key).text for api in APIS] == [words(5)] * len(APIS)
    assert "<html" in server.get("/").text
    server.rows(len(APIS))
