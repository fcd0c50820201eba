"""Stand-ins for the engines and the moderation service, on real loopback sockets."""

from tests.support.engine import faults, retrieval, tokenizer
from tests.support.engine.engine import Engine
from tests.support.engine.flavours import FLAVOURS
from tests.support.engine.moderation import Moderation
from tests.support.engine.script import words

__all__ = ["FLAVOURS", "Engine", "Moderation", "faults", "retrieval", "tokenizer", "words"]
