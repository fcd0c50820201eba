"""The queries behind the pages, on SQLite and on MySQL."""

import itertools
import json
import random
import time

import pytest

from llm_server.config.schema import Settings
from llm_server.database import browsing, sessions, switches, transcripts
from llm_server.database.browsing import LogFilter
from llm_server.database.keys import KeyChanges, edit_key, issue_key
from llm_server.database.migrations import open_database
from llm_server.database.request_log import insert_rows
from llm_server.database.tables import prompts

START = 1_700_000_000
VALUES = {"token": "ab", "ip": "cde", "model": "fg", "outcome": ("served", "failed")}


@pytest.fixture(params=["sqlite", pytest.param("mysql", marks=pytest.mark.xdist_group("mariadb"))])
def database(request, tmp_path):
    mysql = request.getfixturevalue("mysql") if request.param == "mysql" else None
    database = open_database(Settings(data_dir=tmp_path, mysql=mysql))
    yield database
    database.close()


def row(number, **values):
    blank = {c.name: None if c.nullable else c.type.python_type() for c in prompts.c}
    known = {"request_id": str(number), "timestamp": START + number, "outcome": "served"}
    return blank | known | {"id": number + 1, "charged": True} | values


def every_page(database, **wanted):
    pages = [database.run(browsing.list_requests, LogFilter(**wanted), Settings())]
    while cursor := pages[-1]["next"]:
        pages.append(
            database.run(browsing.list_requests, LogFilter(**wanted, cursor=cursor), Settings())
        )
    return pages


def test_paging_finds_each_matching_row_once_under_any_filters(database, monkeypatch):
    monkeypatch.setattr(browsing, "MAX_SEARCHED", 9)
    dice = random.Random(0)
    rows = [
        row(number, **{by: dice.choice(values) for by, values in VALUES.items()})
        | {"timestamp": START + dice.randrange(60) / 3}  # many share a moment
        for number in range(200)
    ]
    database.run(insert_rows, rows)
    rows.sort(key=lambda it: (it["timestamp"], it["id"]), reverse=True)
    tests = {
        by: (values[0], lambda it, by=by: it[by] == VALUES[by][0]) for by, values in VALUES.items()
    }
    tests["since"] = START + 4, lambda it: it["timestamp"] >= START + 4
    tests["until"] = START + 15, lambda it: it["timestamp"] < START + 15

    for chosen in itertools.product((False, True), repeat=len(tests)):
        names = list(itertools.compress(tests, chosen))
        pages = every_page(database, limit=7, **{name: tests[name][0] for name in names})
        found = [it["id"] for page in pages for it in page["requests"]]
        assert found == [it["id"] for it in rows if all(tests[n][1](it) for n in names)], names


def test_a_search_stops_after_so_many_rows_and_says_where(database, monkeypatch):
    monkeypatch.setattr(browsing, "MAX_SEARCHED", 10)
    rows = [row(n, token="ab"[n % 2], model="fg"[n % 2]) for n in range(1, 31)]
    database.run(insert_rows, [row(0, token="a", model="g"), *rows])

    first, second = every_page(database, token="a", model="g")

    assert (first["requests"], first["searched_back_to"]) == ([], START + 11)
    assert [it["request_id"] for it in second["requests"]] == ["0"]


def test_one_request_is_loaded_whole(database):
    stored = row(1, prompt="🦙\n<b>", queue_time=0.25)
    database.run(insert_rows, [row(0), stored, row(2)])

    assert database.run(browsing.load_request, "1", Settings()).items() >= stored.items() - {
        ("timeline", None)
    }


def test_percentiles_are_of_the_requests_that_joined_the_queue(database):
    rows = [row(number, queue_time=number) for number in range(101)]
    database.run(
        insert_rows, [*rows, row(101, queue_time=999, outcome="failed"), row(102, queue_time=None)]
    )

    assert database.run(browsing.timings, START + 1) == {
        "requests": 101,
        "timed_out": 0,
        "wait": {"p50": 51, "p90": 91, "p99": 100},
        "first_token": {"p50": None, "p90": None, "p99": None},
    }


def test_the_last_day_has_every_hour(database):
    recent, old = time.time() - 2 * 3600, time.time() - 25 * 3600
    database.run(insert_rows, [row(n, timestamp=at) for n, at in enumerate((recent, recent, old))])

    hours = database.run(browsing.last_day)

    assert len(hours) == 24
    assert {hour: count for hour, count in hours.items() if count} == {recent // 3600 * 3600: 2}


def test_a_cookie_stands_for_its_key_until_that_is_revoked(database):
    _, key = database.run(issue_key, KeyChanges(admin=True))
    cookie = database.run(sessions.begin_session, key.id)
    assert database.run(sessions.session_key, cookie) == key

    database.run(edit_key, key.id, KeyChanges(revoked=True))

    assert database.run(sessions.session_key, cookie) is None
    assert not database.run(sessions.has_admin)


def found(database, **wanted):
    return [
        int(it["request_id"]) for one in every_page(database, **wanted) for it in one["requests"]
    ]


def chat(*texts):
    turns = zip(itertools.cycle(("user", "assistant")), texts)
    messages = [{"role": role, "content": text} for role, text in turns]
    return json.dumps(messages, separators=(",", ":"), ensure_ascii=False)


@pytest.mark.parametrize("seconds", [0, 60])
def test_rows_are_found_by_name_network_id_and_words(database, monkeypatch, seconds):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", seconds)
    monkeypatch.setattr(browsing, "_SIFTED_AT_ONCE", 30)
    ids = [database.run(issue_key, KeyChanges(name=it))[1].id for it in ("Ann", "Anna", "Bo")]
    texts = (chat('Ünder "the"\nmoon'), chat("100% sun"))
    rows = [row(n, token=ids[n % 3], ip=f"192.0.2.{n}", prompt=texts[n % 2]) for n in range(90)]
    others = [row(90, ip="2001:db8::1", response="Moon"), row(91, ip="local"), row(92)]
    database.run(insert_rows, rows + others)

    for wanted, numbers in (
        ({"name": "ann"}, range(0, 90, 3)),
        ({"name": "an"}, [n for n in range(90) if n % 3 < 2]),
        ({"name": "nobody"}, []),
        ({"name": "Bo", "token": ids[0]}, []),
        ({"token": "Ann"}, []),
        ({"ip": "192.0.2.16/28"}, range(16, 32)),
        ({"ip": "2001:db8::/32"}, [90]),
        ({"id": "chatcmpl-7"}, [7]),
        ({"words": "MOON"}, range(0, 91, 2)),
        ({"words": '"the" ünder', "name": "Ann", "ip": "192.0.2.0/26"}, range(0, 64, 6)),
        ({"words": "%", "outcome": "served", "token": ids[1]}, range(1, 90, 6)),
        ({"words": "content"}, []),
    ):
        assert found(database, limit=7, **wanted) == list(numbers)[::-1], wanted


def test_a_search_for_words_stops_when_its_time_is_up_and_says_where(database, monkeypatch):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", 0)
    database.run(insert_rows, [row(number, prompt="hay") for number in range(30)])

    first, last = every_page(database, words="needle")

    assert (first["searched_back_to"], last["searched_back_to"]) == (START + 10, None)


def test_the_preview_is_of_what_was_asked(database):
    prompts = (chat("old " * 9000, "reply", "New\nquestion"), chat("é" * 101), None)
    rows = [row(number, prompt=prompt) for number, prompt in enumerate(prompts)]
    database.run(insert_rows, [*rows, row(3, api="kobold", prompt="a" * 200 + "end")])

    listed = database.run(browsing.list_requests, LogFilter(), Settings())["requests"]

    expected = ["New question", "é" * 100 + "…", "", "…" + "a" * 97 + "end"]
    assert [it["preview"] for it in reversed(listed)] == expected


def test_a_chat_that_is_cut_anywhere_is_read_and_marked():
    whole = chat('say "role":"x" \\ \x01 🦙', "two", "three")

    for at in range(3, len(whole) - 2):
        assert transcripts.turns_of("openai-chat", whole[:at])[-1].role == "cut"
        assert transcripts.turns_of("openai-chat", whole[at:])[0].role == "cut"
    assert transcripts.turns_of("openai-chat", whole[:-5])[:-1] == [
        ("user", 'say "role":"x" \\ \x01 🦙'),
        ("assistant", "two"),
        ("user", "thr"),
    ]


def test_a_form_is_claimed_once_and_its_answer_is_kept_for_a_while(database):
    assert [database.run(switches.claim_form, it) for it in "aab"] == [True, False, True]
    assert database.run(switches.load_answer, "a", 60) == b""

    database.run(switches.keep_answer, "a", b"\0answer")
    database.run(switches.release_form, "b")

    assert [database.run(switches.load_answer, "a", age) for age in (60, 0)] == [b"\0answer", None]
    assert database.run(switches.claim_form, "b")
