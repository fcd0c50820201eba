"""Each backend's speed, slots and cache hit rate are shown, and the wait estimate follows them."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import generate, wait_until
from tests.support.engine import words
from tests.support.fleet import Admin, Machine, crowd, texts


def gauges_of(server, backend):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {
        sample.name.removeprefix("llm_server_backend_"): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("backend") == backend
    }


def card_of(admin, backend):
    """The figures on the Live page, by their captions."""
    signed_in = admin.server.post("/admin/sign-in", data={"key": admin.key})
    page = admin.server.get("/admin", cookies=signed_in.cookies).text
    card = page.split(f"<h2>{backend}</h2>")[1].split("</article>")[0]
    return dict(re.findall(r"<dt>(.*?)</dt><dd>(.*?)</dd>", card))


def one_on_each(server, engines, prompt="Hello", **options):
    """A new backend is tried before a measured one is used again."""
    for number, engine in enumerate(engines):
        result = generate(server, prompt=prompt, ip=f"10.0.2.{number + 1}", **options)
        assert (result.shown, len(engine.generations)) == (words(5), 1)
        yield result


def test_the_api_the_live_page_and_metrics_show_the_same_figures(make_server, cleanup):
    slow = cleanup.enter_context(Machine("llamacpp", slots=2, delay=0.1, first_delay=0.4))
    fast = cleanup.enter_context(Machine(delay=0.005))
    server = make_server(slow.entry(name="slow"), fast.entry(name="fast"), workers=2, start=False)
    admin = Admin(server)
    server.start()
    assert card_of(admin, "fast")["Cache hits"] == "–"
    assert "tokens_per_second" not in gauges_of(server, "fast")

    list(one_on_each(server, [slow, fast], "A long card. " * 300))
    fast.cache_counts, gate = (1000, 750), fast.hold(after=1)
    calls = crowd(server, 1)
    admin.wait_for("fast", cache_hit_rate=0.75, processing=1)

    shown = {name: admin.backend(name) for name in ("slow", "fast")}
    assert 0 < shown["slow"]["prompt_tokens_per_second"] < shown["fast"]["prompt_tokens_per_second"]
    assert 0 < shown["slow"]["tokens_per_second"] < gauges_of(server, "fast")["tokens_per_second"]
    admin.wait_for("fast", tokens_per_second=0)  # Its only reply stands still.
    assert shown["slow"]["cache_hit_rate"] == 0, "it does not tell, and we expected no hit"
    for name, slots, caption in (("slow", 2, "Slots"), ("fast", 16, "Learned slots")):
        figures, card = shown[name], card_of(admin, name)
        wait_until(lambda name=name: "cache_hit_rate" in gauges_of(server, name))
        assert figures["slots"] == slots
        assert card[f"{caption} in use"] == f"{figures['processing']} of {slots}"
        assert card["Cache hits"] == f"{figures['cache_hit_rate']:.0%}"
        speeds = (("prompt_tokens", "Prompt tokens/s"), ("tokens", "Tokens/s"))
        for figure, label in speeds[:1] if figures["processing"] else speeds:
            speed = pytest.approx(figures[f"{figure}_per_second"], abs=1)
            assert float(card[label].replace(",", "")) == speed
            assert gauges_of(server, name)[f"{figure}_per_second"] == speed
        assert gauges_of(server, name)["slots"] == slots
    wait_until(lambda: gauges_of(server, "fast")["cache_hit_rate"] == 0.75)
    gate.release()
    assert texts(calls) == {words(5)}


def test_the_wait_estimate_follows_each_backends_speed(make_server, make_engine):
    engines = [make_engine(delay=0.4), make_engine(delay=0.05)]
    server = make_server(*engines, concurrent_gens=1)
    seconds = [server.row_of(result)["gen_time"] for result in one_on_each(server, engines)]
    for engine in engines:
        engine.hold()

    calls = crowd(server, 21)
    server.wait_queue(queued=19, processing=2)

    # From their mean it would be two and a half times as long.
    expected = 20 / sum(1 / it for it in seconds)
    assert server.stats()["queue"]["estimated_wait_sec"] == pytest.approx(expected, rel=0.3)
    for call in calls:
        call.drop()
