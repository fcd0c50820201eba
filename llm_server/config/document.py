"""Reads YAML as admins save it, remembering the line of every key.

Every scalar stays a string for the schema to interpret. YAML's own guesses would turn the password
0123 into 83 and the alias `no` into false.
"""

import re
from dataclasses import dataclass, field

import yaml
from yaml.reader import Reader, ReaderError

from llm_server.generation import Json

KeyPath = tuple[str | int, ...]

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # libyaml also allows tabs after a colon
_NULLS = ("", "~", "null", "Null", "NULL")
# Valid YAML that does not say what was typed: a tag, an anchor of nothing, a comment.
_SWALLOWED = re.compile(r"\w+:\s+(![^!]|&[^\s,}]+\s*($|[,}]))|\w*(api_key|password):\s+#\S")


@dataclass
class Document:
    text: list[str] = field(default_factory=list)
    values: Json = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)
    mistakes: list[tuple[int, str]] = field(default_factory=list)

    def line_of(self, path: KeyPath) -> int:
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path, 0)


def read_document(content: bytes) -> Document:
    document = Document()
    try:
        document.text = Reader(content).buffer.lstrip("\ufeff").rstrip("\0").splitlines()
        roots = [root for root in yaml.compose_all(content, _LOADER) if not _is_null(root)]
        for root in roots[1:]:
            document.mistakes.append((root.start_mark.line, "a second document starts at `---`"))
        if roots and isinstance(values := _plain(roots[0], (), document), dict):
            document.values = values
        elif roots:
            document.mistakes.append((roots[0].start_mark.line + 1, "expected `key: value` lines"))
    except ReaderError as error:
        is_stray = error.encoding == "unicode" and error.character
        stray = f"remove the control character U+{error.character:04X}"
        unread = "this is not UTF-8, nor UTF-16 with a BOM; save it as UTF-8"
        document.mistakes.append((0, stray if is_stray else unread))
    except yaml.MarkedYAMLError as error:
        document.mistakes.append(_syntax_mistake(error, document.text))
    except (yaml.YAMLError, RecursionError):
        document.mistakes.append((0, "this is not YAML text"))
    return document


def read_value(text: str) -> object:
    document = read_document(f"value: {text}".encode())
    return text if document.mistakes else document.values.get("value")


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS


def _plain(node: yaml.Node, path: KeyPath, document: Document) -> object:
    line = node.start_mark.line + 1
    document.lines.setdefault(path, line)
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, path, document)
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*path, at), document) for at, item in enumerate(node.value)]
    if isinstance(node, yaml.ScalarNode) and not node.style:
        if node.value.startswith(("“", "‘", "„")) and node.value.endswith(("”", "’", "“")):
            document.mistakes.append((line, "curly quotes are not quotes in YAML; use \" or '"))
        return node.value.strip()  # YAML leaves no-break spaces on
    return node.value


def _mapping(node: yaml.MappingNode, path: KeyPath, document: Document) -> Json:
    values: Json = {}
    merged: Json = {}
    seen: dict[str, int] = {}
    for key_node, value_node in node.value:
        key, line = str(key_node.value), key_node.start_mark.line + 1
        if key in seen:
            document.mistakes.append((line, f"duplicate key {key}, first set on line {seen[key]}"))
        elif key != key.strip() and not key_node.style:
            document.mistakes.append((line, "a no-break space stands where a plain one must"))
        elif node.flow_style and key.isdecimal() and _is_null(value_node):
            document.mistakes.append((line, "a comma ends a value here; write 0.7, not 0,7"))
        elif isinstance(value_node, yaml.ScalarNode) and _is_swallowed(key_node, document):
            document.mistakes.append((line, f"{key}: put a value that starts with !&# in quotes"))
        elif key == "<<" and isinstance(value_node, yaml.MappingNode):
            merged = _mapping(value_node, path, document)
        else:
            seen[key] = document.lines[(*path, key)] = line
            if not _is_null(value_node):
                values[key] = _plain(value_node, (*path, key), document)
            elif path == ("tiers",):  # leaving it out would have its keys refused
                values[key] = {}
    return merged | values


def _is_swallowed(key_node: yaml.Node, document: Document) -> bool:
    mark = key_node.start_mark
    return bool(_SWALLOWED.match(document.text[mark.line], mark.column))


def _syntax_mistake(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    for at in marks:
        line = lines[at] if at < len(lines) else ""
        if "\t" in line[: len(line) - len(line.lstrip())]:
            return at + 1, "a tab is used for indenting; YAML needs spaces"
        if line.startswith("```"):
            return at + 1, "remove the ``` lines that came with the pasted text"
    # The parser may trip only on the line after.
    for at, line in enumerate(lines[: marks[0] + 1]):
        if ":\xa0" in line or (at in marks and "\xa0" in line):
            return at + 1, "a no-break space stands where a plain one must"
    # For an unfinished key or quote, where it began says more than where the parser gave up.
    at = marks[-1] if "scanning" in (error.context or "") else marks[0]
    return at + 1, f"not valid YAML: {error.problem}"
