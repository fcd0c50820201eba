"""Starting and stopping, as an admin does it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import requests

from tests.support.clients import APIS, generate, wait_until
from tests.support.engine import words
from tests.support.ports import free_port, is_listening
from tests.support.processes import ROOT, ProcessTree


def health(port):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=30).ok


@pytest.mark.timeout(600)
def test_start_sh_sets_up_a_fresh_copy_once_and_cleans_up_after_itself(tmp_path, engine, cleanup):
    folder = tmp_path / ("a folder with spaces and a very long name " * 3).strip()
    shutil.copytree(ROOT / "llm_server", folder / "llm_server")
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    for name in ("start.sh", "server.py", "pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, folder)
    # Only Python and the shell's tools, so that Redis has to come from its wheel.
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "python3").symlink_to(os.path.realpath(sys.executable))
    for name in ("bash", "cat", "cksum", "dirname", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    environment = os.environ | {"PATH": str(tools), "XDG_DATA_HOME": str(folder / "data")}
    environment["PIP_COMPILE"] = "0"  # most of what is installed is never imported
    port = free_port()

    def start(log):
        command = [folder / "start.sh", "--backend", f"{engine.url}/v1/", "--port", port]
        tree = ProcessTree(command, tmp_path / log, environment, cwd=tmp_path)
        cleanup.callback(tree.kill)
        tree.wait_ready(lambda: "is listening" in tree.log() and health(port), timeout=500)
        assert generate(f"http://127.0.0.1:{port}").text == words(5)
        return tree

    first = start("first.log")
    assert any("valkey" in process.name() for process in first.members())
    first.send(signal.SIGKILL)
    second = start("second.log")
    os.killpg(second.pid, signal.SIGINT)  # what Ctrl-C does

    assert second.wait(10) == 0
    wait_until(lambda: not first.members() and not second.members(), timeout=5)
    assert "Installing" in first.log()
    assert "Installing" not in second.log()
    assert f"ws://127.0.0.1:{port}/api/v1/stream" in second.log()
    assert f"http://127.0.0.1:{port}/openai/v1" in second.log()
    assert "Traceback" not in first.log() + second.log()
    assert (folder / "data/llm-server/llm-server.db").exists()


def test_with_no_backend_reachable_it_waits_says_why_and_recovers(make_server, engine):
    engine.stop()
    server = make_server(engine, wait="port")

    results = [generate(server, api) for api in APIS]
    unhealthy = server.get("/health")

    assert all("backend-1 cannot be reached" in result.shown for result in results)
    assert {result.status for result in results} == {503, 101}
    assert (unhealthy.status_code, "cannot be reached" in unhealthy.text) == (503, True)
    assert f"Waiting for backend-1 at {engine.url}" in server.log()
    assert str(engine.port) not in unhealthy.text + str(results) + str(server.stats())
    engine.start()
    wait_until(lambda: server.get("/health").ok)
    assert generate(server).text == words(5)
    assert [row["outcome"] for row in server.rows(8)] == ["refused"] * 7 + ["served"]


def test_the_very_first_request_is_served(make_server, engine):
    server = make_server(engine, wait=None, fork=False)
    wait_until(lambda: is_listening(server.port), timeout=30, interval=0.001)

    assert generate(server).text == words(5)


def one_line_from(server):
    done = server.cli("serve", check=False)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def test_what_stands_in_the_way_is_said_in_one_line(make_server, server, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "garbage.db").write_text("This is no database. " * 100)

    def attempt(**config):
        return one_line_from(make_server(start=False, **config))

    # In a new interpreter, so that a warning from an import would count as a line.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in attempt(port=taken.getsockname()[1], fork=False)
    assert "did you mean auth_required?" in attempt(auth_requierd=True)
    assert "Cannot write to the data_dir" in attempt(data_dir=tmp_path / "file/data")
    assert "Another server is using" in attempt(data_dir=server.data_dir)
    assert "not a database" in attempt(database_path=tmp_path / "garbage.db")


def test_a_plain_gunicorn_serves_it_too(make_server, engine, real_redis, cleanup):
    server = make_server(engine, redis_url=real_redis.url, start=False)
    command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--no-control-socket"]
    command += ["-b", f"127.0.0.1:{server.port}", "-w", "2", "server:app"]
    environment = os.environ | {"LLM_SERVER_CONFIG": str(server.config_path)}
    gunicorn = ProcessTree(command, server.log_path, environment)
    cleanup.callback(gunicorn.kill)
    gunicorn.wait_ready(lambda: health(server.port), timeout=30)

    assert [generate(server, api).text for api in APIS] == [words(5)] * len(APIS)

    server.rows(len(APIS))


def test_forwarding_headers_count_only_from_trusted_proxies(make_server, engine):
    server = make_server(engine, trusted_proxies=["10.0.2.1"])

    generate(server, ip="10.51.100.1")
    generate(server, ip="10.51.100.2")
    server.edit_config(trusted_proxies=["127.0.0.1"], client_ip_header="cf-connecting-ip")
    server.wait_for_log("Applied the new config")
    generate(server, ip="10.51.100.3", headers={"CF-Connecting-IP": "FD00:DB8::1"})

    assert [row["ip"] for row in server.rows(3)] == ["127.0.0.1", "127.0.0.1", "fd00:db8::1"]
    assert server.log().count("not in trusted_proxies") == 1


@pytest.fixture
def with_a_gpu(tmp_path):
    """An environment in which `vllm serve` is installed, and is the stand-in engine."""
    environment = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    find = "from llm_server.runtime.launched_engine import engine_venv; print(engine_venv('vllm'))"
    venv = subprocess.check_output([sys.executable, "-c", find], env=environment, text=True).strip()
    options = """'{"model": "'$2'", "port": '$6'}'"""
    programs = {
        tmp_path / "nvidia-smi": "echo GPU 0: Stand-in",
        tmp_path / venv / "installed": "",
        tmp_path / venv / "bin/vllm": "echo Loading weights\n"
        "[ $2 = org/missing ] && exit 1\n"
        f"cd '{ROOT}' && exec '{sys.executable}' -m tests.support.engine {options}",
    }
    for path, script in programs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    return {name: environment[name] for name in ("XDG_CACHE_HOME", "PATH")}


def test_a_launched_engine_is_restarted_and_stopped_with_the_server(make_server, with_a_gpu):
    server = make_server(args=["--model", "org/model"], env=with_a_gpu)
    assert generate(server, "chat").body["model"] == "org/model"
    server.wait_for_log("has loaded")

    (engine,) = [it for it in server.process.members() if "tests.support.engine" in it.cmdline()]
    engine.kill()

    wait_until(lambda: server.log().count("Loading weights") == 2)
    wait_until(lambda: generate(server).text == words(5), timeout=20, interval=0.2)
    assert server.stop() == 0
    assert not server.process.members()


def test_an_engine_that_cannot_load_stops_the_server(make_server, with_a_gpu):
    server = make_server(args=["--model", "org/missing"], env=with_a_gpu, wait=None)

    assert server.process.wait(30) == 1
    assert "could not load org/missing" in server.log().splitlines()[-1]
    assert not server.process.members()
