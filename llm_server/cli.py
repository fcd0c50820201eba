"""The `llm-server` command."""

import sys
from pkgutil import resolve_name

import click

from llm_server.errors import ServerError, SetupError

# Each is imported only when it is called: `lend` must run where the server's modules cannot.
COMMANDS = {
    "backup": "backup:backup",
    "block": "blocks:block",
    "config": "serving:config_group",
    "erase": "tokens:erase",
    "invite": "invites:invite",
    "lend": "lend:lend",
    "maintenance": "serving:maintenance",
    "member": "members:member",
    "reload": "serving:reload",
    "serve": "serving:serve",
    "token": "tokens:token",
    "usage": "usage:usage",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        ours = ["lend"] if sys.platform == "win32" else COMMANDS
        return sorted({*ours, *self.commands})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS and cmd_name in self.list_commands(ctx):
            command = resolve_name(f"llm_server.commands.{COMMANDS[cmd_name]}")
            self.commands.setdefault(cmd_name, command)
        return self.commands.get(cmd_name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="llm-server", prog_name="llm-server")
def cli() -> None:
    """Share a cluster of GPUs over the KoboldAI, OpenAI, Anthropic and Ollama APIs."""


def main(arguments: list[str] | None = None) -> None:
    try:
        cli(arguments, prog_name="llm-server")
    except (SetupError, ServerError) as error:
        reason = getattr(error, "reason", None)  # a database's, which only the admin may see
        sys.exit(f"The database is not available: {reason}" if reason else str(error))
