"""Fill SQLite's request log with a million rows, then time every page and every filter."""

import argparse
import functools
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from benchmarks.harness.bench import Bench, progress, run
from benchmarks.harness.engine import start_engine
from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.gateways import backend, launch_ours
from llm_server.config.schema import Settings
from llm_server.database.keys import KeyChanges, issue_key
from llm_server.database.migrations import open_database
from llm_server.database.request_log import insert_rows
from llm_server.database.usage import DAY

DAYS = 90
KEYS = 200
ADDRESSES = 5000
REPEATS = 9
BACKENDS = 10
ATTEMPT = {"slots": 4, "memory": 0.5, "tokens": 100, "first_token": 0.2, "ended": "completed"} | {
    "prompt_tokens": 250,
    "cached_tokens": 100,
}
MODELS = {"big": 60, "small": 35, "rare": 5}
OUTCOMES = {"served": 90, "cancelled": 5, "refused": 4, "failed": 1}


def made_up_rows(count: int, key_ids: list[str], start: float) -> Iterator[dict[str, Any]]:
    """A third of the rows are of the first key and address, which never use the model `small`.
    Filtering on both is the worst case: many rows to search, and none to find."""
    dice = random.Random(0)
    for number in range(count):
        user = 0 if dice.random() < 1 / 3 else dice.randrange(1, ADDRESSES)
        [model] = dice.choices(list(MODELS), list(MODELS.values()))
        [outcome] = dice.choices(list(OUTCOMES), list(OUTCOMES.values()))
        yield {
            "request_id": f"{number:028x}",
            "timestamp": start + DAYS * DAY * number / count,
            "ip": address(user),
            "token": None if user % 2 else key_ids[user // 2 % KEYS],
            "api": "kobold",
            "model": "big" if model == "small" and user // 2 % KEYS == 0 else model,
            "outcome": outcome,
            "is_error": outcome != "served",
            "status": 200 if outcome == "served" else 503,
            "charged": outcome in ("served", "cancelled"),
            "prompt_tokens": 250,
            "response_tokens": 100,
            "queue_time": dice.expovariate(1),
            "first_token_time": dice.expovariate(4),
            "gen_time": dice.uniform(1, 9),
            "steps": [
                {"at": 0, "seconds": dice.expovariate(1), "wait": "slot"},
                {"at": 1, "seconds": 5, "backend": f"gpu-{number % BACKENDS}"} | ATTEMPT,
            ],
            "backend_url": "http://127.0.0.1:8000",
            "request_url": "/api/v1/generate",
            "error": None,
            "headers": '{"user-agent":"benchmark"}',
            "parameters": '{"max_tokens":100,"temperature":0.8}',
            "prompt": "word " * 200,
            "response": "word " * 80,
        }


def address(user: int) -> str:
    return f"10.0.{user // 256}.{user % 256}"


def fill(folder: Path, count: int, start: float) -> tuple[str, list[str]]:
    """Writes as the server does, usage totals included. Returns an admin key and users' ids."""
    database = open_database(Settings(data_dir=folder))
    secret, _ = database.run(issue_key, KeyChanges(admin=True))
    key_ids = [database.run(issue_key, KeyChanges(name=f"user {n}"))[1].id for n in range(KEYS)]
    rows = made_up_rows(count, key_ids, start)
    while batch := list(itertools.islice(rows, 10_000)):
        database.run(insert_rows, batch)
    database.close()
    return secret, key_ids


def visits(count: int, key_ids: list[str], start: float) -> dict[str, str]:
    def day(number: int) -> str:
        return datetime.fromtimestamp(start + number * DAY, UTC).strftime("%Y-%m-%dT%H:%M")

    busiest = {"token": key_ids[0], "ip": address(0)}
    filters: dict[str, dict[str, str]] = {
        "no filter": {},
        "a page near the end": {"cursor": f"{start + DAY}_0"},
        "the busiest key": {"token": key_ids[0]},
        "a quiet address": {"ip": address(7)},
        "a model": {"model": "rare"},
        "an outcome": {"outcome": "failed"},
        "a period": {"since": day(10), "until": day(20)},
        "an unknown key": {"token": "unknown"},
        "all six filters": {**busiest, "model": "rare", "outcome": "failed"}
        | {"since": day(10), "until": day(80)},
        "two common values that never meet": {"token": key_ids[0], "model": "small"},
        "four common values that never meet": {**busiest, "model": "small", "outcome": "served"},
        "a member's name": {"token": "user 7"},
        "a network": {"ip": "10.0.3.0/24"},
        "a backend": {"backend": "gpu-3"},
        "running at a time": {"running_at": day(40)},
        "a word that no row has": {"words": "needle"},
    }
    return {
        "Status page": "/",
        "Live": "/admin",
        "History, a day": f"/admin/history?until={day(40)[:10]}",
        "History, a week": f"/admin/history?until={day(40)[:10]}&days=7",
        "Members": "/admin/members",
        "One key": f"/admin/keys/{key_ids[0]}",
        **{f"Usage, {days} days": f"/admin/usage?days={days}" for days in (7, 30, 90)},
        "Usage, 30 days by address": "/admin/usage?by=address",
        "One request": f"/admin/requests/{count // 2:028x}",
        **{f"Log, {name}": f"/admin/requests?{urlencode(it)}" for name, it in filters.items()},
    }


async def milliseconds(bench: Bench, url: str, cookie: str) -> float:
    began = time.perf_counter()
    async with bench.http.get(url, headers={"Cookie": cookie}) as response:
        await response.read()
        if response.status != 200:
            raise BenchmarkFailed(f"{url} answered {response.status}.")
    return (time.perf_counter() - began) * 1000


async def measure(count: int, bench: Bench) -> bool:
    folder, start = bench.new_folder("pages"), time.time() - DAYS * DAY
    progress(f"Writing {count:,} rows.")
    secret, key_ids = fill(folder, count, start)
    engine = await start_engine(bench)
    gateway = launch_ours(bench, [backend(engine.url)], folder=folder, cores=bench.all_cores)
    await gateway.first_answer()
    url = gateway.client.url
    signing_in = bench.http.post(
        f"{url}/admin/sign-in", data={"key": secret}, allow_redirects=False
    )
    async with signing_in as response:
        cookie = response.headers["Set-Cookie"].partition(";")[0]

    size = (folder / "llm-server.db").stat().st_size
    print(f"{count:,} rows, {size / 2**30:.1f} GiB\n")
    print("| Page | First, ms | Median, ms |\n|---|--:|--:|")
    for name, path in visits(count, key_ids, start).items():
        first, *rest = [await milliseconds(bench, url + path, cookie) for _ in range(1 + REPEATS)]
        print(f"| {name} | {first:.0f} | {statistics.median(rest):.0f} |")
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    run(functools.partial(measure, parser.parse_args().rows))
