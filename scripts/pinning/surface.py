"""Writes a release's commands, config keys and routes, a line for each. Run by pin_release.py."""

import sys
from pathlib import Path

import yaml
from release import outer_names


class Dumper(yaml.SafeDumper):
    def represent_list(self, items: list[str]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


Dumper.add_representer(list, Dumper.represent_list)

if __name__ == "__main__":
    surface = {
        "commands": outer_names.describe_commands(),
        "config": outer_names.describe_config(),
        "routes": outer_names.describe_routes(),
    }
    for kind, names in surface.items():
        text = yaml.dump(names, Dumper=Dumper, sort_keys=False, width=100)
        Path(sys.argv[1], f"{kind}.yml").write_text(f"# Written by scripts/pin_release.py.\n{text}")
