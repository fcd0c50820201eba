"""Every command, config key and route of every release is still there."""

import pytest
import yaml

from tests.contract.release import outer_names
from tests.contract.release.pinned import releases

CHECKS = {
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


def test_a_missing_command_flag_key_or_route_is_noticed():
    commands = {
        "llm-server lost": {},
        "llm-server usage": {"--lost": ["flag"], "--format": ["value", "=lost"]},
        "llm-server token revoke": {},
    }
    config = {"lost": [], "models.*.forced.lost": [], "cluster.[].mode": ["vllm", "lost"]}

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
