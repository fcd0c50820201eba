"""Both ends of a tunnel, real or played by a test, and what may stand between them."""

import contextlib
import json
import os
import queue
import re
import secrets
import socket
import subprocess
import threading

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.support import forking
from tests.support.engine import words
from tests.support.ports import HOST, free_port
from tests.support.processes import ROOT, ProcessTree
from tests.support.services import find_program, require
from tests.support.waiting import background, wait_until

CONSENTING = {"anonymous": {"lent": True}}  # tiers under which callers without a key use lenders


class Lender(ProcessTree):
    """`llm-server lend`. `program` replaces `python -m llm_server`."""

    def __init__(self, folder, server, key, engine, *flags, program=None, env=None):
        arguments = ["lend", "--server", getattr(server, "url", server), "--backend", engine.url]
        arguments += [*(["--key", key] if key else []), *flags]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLM_SERVER_")}
        super().__init__(
            [*(program or forking.COMMAND), *arguments],
            folder / f"lender-{secrets.token_hex(4)}.log",
            inherited | {"PYTHONUNBUFFERED": "1"} | (env or {}),
            fork=not program,
        )

    def says(self, text, times=1):
        self.wait_ready(lambda: self.log().count(text) >= times, 30)
        return self

    def close(self):
        self.kill()
        print(f"Output of a lender:\n{self.log()}")
        assert "Traceback" not in self.log()


class _End:
    """One end of a tunnel, which says whatever the test likes."""

    def __init__(self, websocket):
        self.websocket = websocket
        self.frames = []
        self.is_closed = False

    def send(self, frame):
        with contextlib.suppress(ConnectionClosed):
            self.websocket.send(frame if isinstance(frame, str | bytes) else json.dumps(frame))

    def having(self, field, **fields):
        return [it for it in self.frames if field in it and fields.items() <= it.items()]

    def wait_for(self, field, **fields):
        found = wait_until(lambda: self.having(field, **fields), 20, lambda: (field, self.frames))
        return found[-1]

    def _takes(self, frame):
        return False

    def listen(self, on_frame):
        with contextlib.suppress(ConnectionClosed):
            for text in self.websocket:
                if not self._takes(frame := json.loads(text)):
                    self.frames.append(frame)
                    on_frame(frame)
        self.is_closed = True


class MockLender(_End):
    """`models` has each one's context. It answers every call with the frames in `script`."""

    def __init__(self, server, key, models, **loan):
        self._closing = contextlib.ExitStack()
        options = {"additional_headers": {"Authorization": f"Bearer {key}"}, "proxy": None}
        url = f"{server.ws_url}/v1/lend"
        super().__init__(self._closing.enter_context(connect(url, close_timeout=1, **options)))
        self.script = [{"delta": {"text": "lent", "finish_reason": "stop"}}, {"end": None}]
        offered = {name: {"context": context} for name, context in models.items()}
        self.loan = {"instance": secrets.token_hex(4), "models": offered, "slots": 4} | loan
        self._done = threading.Event()
        self.send({"offer": self.loan})
        background(self.listen, self._answer)
        background(self._keep_offering)

    def accepted(self):
        """Waits for the names, by when every process knows of the loan."""
        return wait_until(lambda: [name for it in self.frames for name in it.get("accepted", ())])

    def close(self):
        self._done.set()
        self._closing.close()

    def _takes(self, frame):
        """It passes the server's checks, which alone have no salt, and keeps no record of them."""
        if is_check := frame.get("generation", {}).get("cache_salt") == "":
            self.send(
                {"call": frame["call"], "delta": {"text": words(8), "finish_reason": "length"}}
            )
            self.send({"call": frame["call"], "end": None})
        return is_check

    def _answer(self, frame):
        for answer in self.script if "generation" in frame else ():
            self.send({"call": frame["call"]} | answer if isinstance(answer, dict) else answer)

    def _keep_offering(self):
        while not self._done.wait(1):
            self.send({"offer": self.loan})


class MockServer:
    """It takes any key. `refusal` is a status and a text with which it answers everything."""

    def __init__(self, tls=None):
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.port}"
        self.refusal = None
        self.cuts_handshakes = 0
        self._tunnels = queue.Queue()
        self._server = serve(self._hold, HOST, self.port, process_request=self._admit, ssl=tls)
        background(self._server.serve_forever)

    def next_tunnel(self):
        tunnel = self._tunnels.get(timeout=30)
        tunnel.wait_for("offer")
        return tunnel

    def close(self):
        self._server.shutdown()

    def _admit(self, connection, request):
        if self.refusal:
            return connection.respond(*self.refusal)
        if self.cuts_handshakes:
            self.cuts_handshakes -= 1
            connection.socket.shutdown(socket.SHUT_RDWR)
        return None

    def _hold(self, websocket):
        self._tunnels.put(end := _End(websocket))
        end.listen(lambda frame: "offer" in frame and end.send({"accepted": ["test-model"]}))


@contextlib.contextmanager
def nginx_before(server, folder, *, address=HOST, port=None, sub_path=False):
    """The shipped file, changed for a sub-path as its comment says. Gives the server's new URL."""
    port, site = port or free_port(), (ROOT / "config/nginx.conf").read_text()
    if sub_path:
        advice = "\n".join(re.findall(r"(?m)^ *#(location /llm/.*| +proxy_.*)", site))
        site, count = re.subn(r"location / \{\s+proxy_pass .*", advice, site)
        assert count == 1
    site = site.replace("listen 80;", f"listen {address}:{port};")
    site = site.replace("127.0.0.1:5000", f"{HOST}:{server.port}")
    site = site.replace("/var/log/nginx", str(folder))
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{name}_temp_path {name};" for name in temporary)
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {paths}\n{site} }}")
    command = [require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    process = ProcessTree(command, folder / "nginx.log")
    try:
        process.wait_ready((folder / "nginx.pid").exists, 20)  # written once it listens
        yield f"http://{address}:{port}{'/llm' if sub_path else ''}"
    finally:
        process.kill()


class Home:
    """A network namespace from which packets go only to `port` at `gateway`, so that nothing in it
    can answer a connection from outside."""

    def __init__(self):
        self.port = free_port()  # no other test process has it, so it also makes the names unique
        self._name = f"llm-{self.port}"
        network = f"198.18.{self.port // 64 % 256}"  # of the range that is set aside for tests
        self.gateway, self.address = (f"{network}.{self.port % 64 * 4 + it}" for it in (1, 2))
        self._ip = find_program("ip") or pytest.skip("Namespaces need `ip`, from iproute2.")
        self.inside = [self._ip, "netns", "exec", self._name]

    def __enter__(self):
        name = self._name
        for step in (
            f"netns add {name}",
            f"link add {name} type veth peer name home netns {name}",
            f"address add {self.gateway}/30 dev {name}",
            f"link set {name} up",
            f"-n {name} address add {self.address}/30 dev home",
            f"-n {name} link set home up",
            f"-n {name} link set lo up",
            f"-n {name} rule add priority 1 iif lo ipproto tcp dport {self.port} lookup main",
            f"-n {name} rule add priority 2 iif lo ipproto tcp prohibit",
        ):
            if (done := self._run(step)).returncode:
                self.__exit__()
                pytest.skip(f"Network namespaces are not allowed here: ip {step}: {done.stderr}")
        return self

    def __exit__(self, *exception):
        self._run(f"link delete {self._name}")
        self._run(f"netns delete {self._name}")

    def _run(self, step):
        return subprocess.run([self._ip, *step.split()], capture_output=True, text=True)
