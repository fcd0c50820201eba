"""What admins and clients type: commands and flags, config keys, and routes."""

import re
import typing
from unittest.mock import MagicMock

import click
import yaml
from pydantic import AliasChoices, BaseModel

from llm_server.app import create_app
from llm_server.cli import cli
from llm_server.config.loading import ConfigSource
from llm_server.config.schema import Settings
from llm_server.errors import SetupError

# Commands


def describe_commands(command=cli, parent=None):
    """{command: {flag, or argument's place: its traits}}"""
    name = command.name if parent else "llm-server"
    context = click.Context(command, parent, name, **command.context_settings)
    parameters, place = {}, 0
    for it in command.get_params(context):
        place += isinstance(it, click.Argument)
        is_option = isinstance(it, click.Option)
        for spelling in sorted(it.opts + it.secondary_opts) if is_option else [f"argument {place}"]:
            parameters[spelling] = _traits(it)
    described = {context.command_path: parameters}
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        described |= describe_commands(command.get_command(context, child), context)
    return described


def _traits(parameter):
    traits = ["flag" if getattr(parameter, "is_flag", False) else "value"]
    traits += ["repeatable"] * parameter.multiple + ["required"] * parameter.required
    return traits + [f"={choice}" for choice in getattr(parameter.type, "choices", ())]


def command_misses(pinned):
    current = describe_commands()
    for command, parameters in pinned.items():
        if (now := current.get(command)) is None:
            yield f"{command} is gone"
            continue
        for name, traits in parameters.items():
            if name not in now:
                yield f"{command} {name} is gone"
                continue
            takes_any = not any(trait.startswith("=") for trait in now[name])
            for lost in sorted(set(traits) - set(now[name]) - {"required"}):
                if not (lost.startswith("=") and takes_any):
                    yield f"{command} {name} has lost: {lost}"
        for name, traits in now.items():
            if "required" in traits and "required" not in parameters.get(name, ()):
                yield f"{command} now requires {name}"


# Config keys


def describe_config(section=Settings, prefix=""):
    """{key: the words that it takes, if it takes only some}. `[]` is any item, `*` any name."""
    described = {}
    for name, field in section.model_fields.items():
        alias = field.validation_alias
        for spelling in alias.choices if isinstance(alias, AliasChoices) else [name]:
            described[prefix + spelling] = []
            for step, leaf in _leaves(field.annotation):
                if isinstance(leaf, str):
                    described[prefix + spelling].append(leaf)
                elif isinstance(leaf, type) and issubclass(leaf, BaseModel):
                    described |= describe_config(leaf, f"{prefix}{spelling}.{step}")
    return described


def _leaves(annotation, step=""):
    step += {tuple: "[].", list: "[].", dict: "*."}.get(typing.get_origin(annotation), "")
    if arguments := typing.get_args(annotation):
        for argument in arguments:
            yield from _leaves(argument, step)
    else:
        yield step, annotation


def config_misses(pinned):
    """Asks the loader, not the schema, since either may be what keeps an old key working."""
    for key, choices in pinned.items():
        if "unknown key" in _mistakes(key, "anything"):
            yield f"{key} is gone"
        else:
            yield from (f"{key} refuses {it}" for it in choices if _mistakes(key, it))


def _mistakes(key, value):
    for step in reversed(key.split(".")):
        if step == "[]":
            value = [{"backend_url": "http://engine.invalid"} | value]
        else:
            value = {"model" if step == "*" else step: value}
    try:
        ConfigSource().load(yaml.safe_dump(value).encode())
    except SetupError as error:
        return str(error)
    return ""


# Routes


def describe_routes():
    """{rule: methods}. A variable's name is left out, since no client sees it."""
    described = {}
    for rule in create_app(MagicMock()).url_map.iter_rules():
        path = re.sub(r"<(?:([^>]+):)?\w+>", lambda match: f"<{match[1] or 'string'}>", rule.rule)
        methods = {"WEBSOCKET"} if rule.websocket else rule.methods - {"HEAD", "OPTIONS"}
        described[path] = sorted({*described.get(path, ()), *methods})
    return dict(sorted(described.items()))


def route_misses(pinned):
    current = describe_routes()
    for path, methods in pinned.items():
        yield from (f"{it} {path} is gone" for it in methods if it not in current.get(path, ()))
