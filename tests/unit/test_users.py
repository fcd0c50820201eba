"""What is kept of the names of the users behind one key."""

from llm_server.accounts.caller import OTHERS, Users


def test_a_key_has_only_so_many_users():
    users = Users()

    names = [users.name_of("bot", f"user-{number}") for number in range(502)]

    assert names[499:] == ["user-499", OTHERS, OTHERS]
    assert (users.name_of("bot", "user-0"), users.name_of("other", "new")) == ("user-0", "new")


def test_long_and_unprintable_names_stay_short_and_apart():
    names = {Users().name_of("bot", start + end) for start in ("x" * 99, "\x1b") for end in "ab"}

    assert sorted(map(len, names)) == [16, 16, 64, 64]
    assert all(name.isprintable() for name in names)


def test_a_hash_cannot_be_matched_without_the_key():
    first, again, other = (Users().name_of("bot", "ann", salt) for salt in ("one", "one", "two"))

    assert first == again != other
