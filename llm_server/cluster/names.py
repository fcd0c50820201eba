"""Model names that an admin has typed, and that no backend serves."""

from collections.abc import Collection, Iterable

from llm_server.cluster.capabilities import spellings
from llm_server.config.schema import Settings


def bare(name: str) -> str:
    """A model that is named by its path must also be found from a URL, where slashes collapse."""
    return name.strip("/")


def unserved(names: Iterable[str], served: Collection[str], settings: Settings) -> list[str]:
    """Returns the names that no backend serves, or none while no backend is known."""
    known = _spelt(served)
    for name, model in settings.models.items():
        if bare(name) in known:
            known |= _spelt(model.aliases)
    for name, model in settings.models.items():
        if model.base:  # If its base is unknown, the warning is about that name.
            known |= _spelt((name, *model.aliases))
    return [name for name in dict.fromkeys(names) if served and bare(name) not in known]


def warnings_about_config(settings: Settings, served: Collection[str]) -> dict[str, str]:
    bases = (model.base for model in settings.models.values())
    of_tiers = (name for tier in settings.tiers.values() for name in tier.models)
    names = filter(None, (settings.default_model, *settings.models, *bases, *of_tiers))
    return {
        name: f"The config names the model {name}, but the backends serve: {', '.join(served)}."
        for name in unserved(names, served, settings)
    }


def _spelt(names: Iterable[str]) -> set[str]:
    return {spelling for name in names for spelling in spellings(bare(name))}
