"""`/metrics`."""

import os
import signal

from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import begin, generate, wait_until


def scrape(server):
    """Returns a function that sums the samples with a name and these labels."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: sum(
        it.value
        for it in samples
        if it.name == f"llm_server_{name}" and labels.items() <= it.labels.items()
    )


def test_every_worker_reports_the_sum_of_all_even_of_one_that_died(make_server, engine):
    server = make_server(engine, workers=2)
    engine.reply("Hi", usage=(7, 1))
    for pid in server.worker_pids():
        with server.only_worker(pid):
            for api in ("kobold", "chat", "chat"):
                generate(server, api)
            generate(server, temperature="hot")

    def shows_the_sums():
        total = scrape(server)
        assert total("requests_total", model="test-model", outcome="served") == 6
        assert total("requests_total", api="kobold", outcome="served") == 2
        assert total("requests_total", outcome="refused") == 2
        assert [total("tokens_total", kind=kind) for kind in ("prompt", "response")] == [42, 6]
        for histogram in ("queue_wait", "first_token", "generation"):
            assert total(f"{histogram}_seconds_count") == 6
        return True

    assert server.on_each_worker_alone(shows_the_sums)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: server.log().count(" is up: ") == 3, timeout=30)
    assert server.on_each_worker_alone(shows_the_sums)


def test_the_queue_the_backends_and_failovers_show_but_nothing_private(make_server, make_engine):
    first, second = make_engine(), make_engine()
    server = make_server(first.entry(name="one"), second, concurrent_gens=1, workers=2)
    gates = [engine.hold() for engine in (first, second)]
    calls = [begin(server, ip="10.0.2.7") for _ in range(3)]
    server.wait_queue(queued=1, processing=2)

    wait_until(lambda: scrape(server)("queue_depth", model="test-model") == 1)
    total = scrape(server)
    assert (total("backend_slots"), total("backend_up")) == (2, 2)
    assert total("backend_slots_in_use", backend="one") == 1

    first.stop()
    gates[1].release()
    assert {call.finish().status for call in calls} == {200}
    wait_until(lambda: scrape(server)("backend_up", backend="one") == 0)
    assert scrape(server)("failovers_total") >= 1

    generate(server, prefix="/invented")
    generate(server, "chat", model="invented")
    text = server.get("/metrics").text
    assert not [word for word in ("invented", "10.0.2.7", "127.0.0.1") if word in text]
