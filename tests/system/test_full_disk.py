"""The log on a disk of 48 MiB, which only the server can see."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import forking
from tests.support.clients import generate, wait_until
from tests.support.engine.wire import Listener
from tests.support.strain import KIB, Memory
from tests.system.test_alerts import Webhook
from tests.system.test_long_texts import prose

MOUNT = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=48m disk "$0" && exec "$@"']


@pytest.mark.timeout(180)
def test_a_filling_disk_warns_then_costs_text_but_no_row_and_can_be_pruned(
    make_server, make_engine, cleanup, tmp_path
):
    if not shutil.which("unshare") or subprocess.run([*MOUNT, tmp_path, "true"]).returncode:
        pytest.skip("This machine allows no mount namespace.")
    webhook = Webhook()
    cleanup.callback(Listener(webhook.port, webhook.handle).stop)
    engine = make_engine(context=2_000_000)
    server = make_server(engine, data_dir=tmp_path, alert_webhook_url=webhook.url, start=False)
    script, key_file = '"$@" token add --admin >"$0" && exec "$@" serve', server.folder / "key"
    server.start(command=[*MOUNT, tmp_path, "sh", "-c", script, key_file, *forking.COMMAND])
    memory, disk = Memory(server), Path(f"/proc/{server.pid}/root{tmp_path}")
    key = key_file.read_text().strip()

    def rows():
        return server.get("/admin/api/requests?limit=200", key=key).json()["requests"]

    def send(number):
        assert generate(server, prompt=prose(number, 250 * KIB)).status == 200
        wait_until(lambda: len(rows()) == number + 1, interval=0.1)
        return server.get(f"/admin/api/requests/{rows()[0]['request_id']}", key=key).json()

    (disk / "ballast").write_bytes(bytes(26 << 20))
    wait_until(lambda: any("disk is filling up" in line for line in webhook.heard()), 20)
    assert send(0)["prompt"]

    (disk / "more").write_bytes(bytes(10 << 20))
    stripped = next(number for number in range(1, 30) if not send(number)["prompt"])
    assert send(stripped + 1)["response_tokens"] == 5
    webhook.wait_for(["Rows of the log are losing their text."])

    server.edit_config(log_retention_days=1e-5)
    wait_until(lambda: not rows(), 40, interval=0.2)
    assert "cannot be pruned" not in server.log()
    assert memory.growth < 100 << 20
