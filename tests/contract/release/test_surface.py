"""Every name of every release is still there, and takes the old call."""

import sys
import textwrap

import pytest
import yaml

from tests.contract.release import outer_names, python_names
from tests.contract.release.pinned import releases
from tests.contract.release.signatures import breaks, from_text

CHECKS = {
    "python": python_names.misses,
    "commands": outer_names.command_misses,
    "config": outer_names.config_misses,
    "routes": outer_names.route_misses,
}


@pytest.mark.parametrize("kind", CHECKS)
@pytest.mark.parametrize("release", releases("surface"))
def test_every_released_name_still_works(release, kind):
    pinned = yaml.safe_load((release / "surface" / f"{kind}.yml").read_bytes())

    misses = list(CHECKS[kind](pinned))

    assert pinned
    assert not misses, "\n".join([f"{len(misses)} changes break release {release.name}:", *misses])


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(a, b)", "(a)", "no longer takes b by name"),
        ("(a, b)", "(b, a)", "takes b in the place of a"),
        ("(a)", "(renamed)", "no longer takes a by name"),
        ("(a)", "(a, /)", "no longer takes a by name"),
        ("(a, b)", "(a, *, b)", "no longer takes b by position"),
        ("(a, b=...)", "(a, new=..., b=...)", "takes new in the place of b"),
        ("(a=...)", "(a)", "now requires a"),
        ("(a)", "(a, *, new)", "now requires new"),
        ("(*, a)", "()", "no longer takes a by name"),
        ("(*rest)", "()", "no longer takes *rest"),
        ("(**rest)", "()", "no longer takes **rest"),
    ],
)
def test_a_broken_signature_is_noticed(old, new, reason):
    assert reason in breaks(from_text(old), from_text(new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, b=...)", "(a=..., b=..., new=..., *, newer=...)"),
        ("(a, /)", "(renamed)"),
        ("(*, a, b)", "(b, a)"),
        ("(a, *, b)", "(*rest, **more)"),
    ],
)
def test_a_wider_signature_passes(old, new):
    assert not list(breaks(from_text(old), from_text(new)))


RELEASED = """
    from abc import ABC, abstractmethod
    from dataclasses import dataclass
    from os import getcwd

    LIMIT = 1

    def fit(text, size=0): ...

    class Refusal(ValueError): ...

    class Engine(ABC):
        def probe(self, patience): ...

    class Special(Engine): ...

    @dataclass
    class Job:
        model: str
        position: int = 0
        _secret: int = 0
"""


@pytest.fixture
def misses_after(tmp_path, monkeypatch):
    """Pins RELEASED as a package, and checks other source against it."""

    def install(folder, source):
        (tmp_path / folder / "sample").mkdir(parents=True)
        (tmp_path / folder / "sample/__init__.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path / folder)
        sys.modules.pop("sample", None)

    def check(source):
        install("old", RELEASED)
        pinned = python_names.describe("sample")
        install("new", source)
        return list(python_names.misses(pinned))

    yield check
    sys.modules.pop("sample", None)


def test_every_broken_name_is_reported_at_once(misses_after):
    assert misses_after("""
        from abc import ABC, abstractmethod

        def fit(text, size): ...

        class Refusal(Exception): ...

        class Engine(ABC):
            def probe(self): ...
            @abstractmethod
            def embed(self): ...

        class Special: ...

        class Job:
            def __init__(self, model, position=0): ...
            def model(self): ...
    """) == [
        "sample.LIMIT is gone",
        "sample.fit now requires size",
        "sample.Refusal is no longer caught as ValueError",
        "sample.Engine.embed is now abstract",
        "sample.Engine.probe no longer takes patience by name",
        "sample.Special.probe is no longer a method",
        "sample.Job.model is now a method",
        "sample.Job.position is gone",
    ]


def test_names_may_be_served_lazily_and_fields_may_become_properties(misses_after):
    assert not misses_after("""
        def __getattr__(name):
            if name not in _MOVED:
                raise AttributeError(name)
            return _MOVED[name]

        class Refusal(ValueError): ...

        class Engine: ...

        class Job:
            def __init__(self, model, position=0, attempt=None): ...
            model = position = property(lambda self: 0)

        Engine.probe = lambda self, patience: None
        _MOVED = {"LIMIT": 2, "fit": lambda text, size=0: None, "Special": Engine}
    """)


def test_a_missing_module_flag_key_or_route_is_noticed():
    commands = {
        "llm-server lost": {},
        "llm-server usage": {"--lost": ["flag"], "--format": ["value", "=lost"]},
        "llm-server token revoke": {},
    }
    config = {"lost": [], "models.*.forced.lost": [], "cluster.[].mode": ["vllm", "lost"]}

    assert "does not import" in next(python_names.misses({"llm_server.lost": {}}))
    assert list(outer_names.command_misses(commands)) == [
        "llm-server lost is gone",
        "llm-server usage --lost is gone",
        "llm-server usage --format has lost: =lost",
        "llm-server token revoke now requires argument 1",
    ]
    assert list(outer_names.config_misses(config)) == [
        "lost is gone",
        "models.*.forced.lost is gone",
        "cluster.[].mode refuses lost",
    ]
    assert list(outer_names.route_misses({"/health": ["GET", "PUT"]})) == ["PUT /health is gone"]
