"""An engine's prefix cache tells a member nothing about another's prompts."""

import pytest

from tests.support.clients import generate
from tests.support.sharing import serving

NOTE = (
    "Dear diary, the code of the safe in the study is seven, four, one, nine, and the spare key "
    "lies under the third flower pot from the left, where nobody will ever think of looking. "
) * 3


def salts(server, engine, *callers):
    for caller in callers:
        assert generate(server, "chat", cache_salt="chosen", **caller).status == 200
    return [it.body.get("cache_salt") for it in engine.generations[-len(callers) :]]


@pytest.mark.parametrize("flavour", ["vllm", "sglang"])
def test_each_member_has_one_salt_on_all_nodes(make_server, make_engine, tmp_path, flavour):
    engine = make_engine(flavour)
    first, second = (make_server(engine, database_path=tmp_path / "shared.db") for _ in range(2))
    ann, bot = first.add_key(), first.add_key(user_header="X-User")
    second.wait_for_key(bot)
    callers = [{"key": ann}, {"ip": "10.0.0.1"}, {"ip": "10.0.0.2"}]
    callers += [{"key": bot, "headers": {"X-User": name}} for name in ("cat", "dan")]

    here = salts(first, engine, *callers)

    assert here == salts(second, engine, *callers)
    assert len({*here, None, "chosen"}) == len(callers) + 2
    assert salts(make_server(engine), engine, callers[1]) != [here[1]], "it must be a secret"


def test_the_admin_may_let_members_share_it(make_server, engine):
    assert salts(make_server(engine, share_prompt_cache=True), engine, {}) == [None]


def cached(server, key, api, **fields):
    usage = generate(server, api, key=key, max_tokens=2, timeout=600, **fields).usage
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_real_llama_shows_a_member_only_their_own_cache(real_llama):
    entry = real_llama.entry(concurrent_gens=1)
    with serving(entry, silence_timeout=120, first_token_timeout=600) as server:
        ann, ben = server.add_key(), server.add_key()
        chat = [{"role": "user", "content": NOTE}]
        later = [*chat, {"role": "assistant", "content": "Oh."}, {"role": "user", "content": "So?"}]

        cached(server, ann, "chat", messages=chat)
        assert cached(server, ben, "chat", prompt=NOTE[:-9]) == 0
        assert cached(server, ann, "chat", messages=later) > 100

        cached(server, ann, "completions", prompt=NOTE)
        assert cached(server, ben, "completions", prompt=NOTE[:150]) == 0
        cached(server, ann, "completions", prompt=NOTE)
        own_guess = server.post("/tokenize", {"prompt": NOTE[:150]}).json()["count"]
        assert cached(server, ben, "completions", prompt=NOTE) <= own_guess

        path = "/v1/completions"
        direct = generate(real_llama, "completions", NOTE, path=path, timeout=600).usage
        assert direct["prompt_tokens_details"]["cached_tokens"] > 100, "the engine does tell"
