"""Searching as people type: letter case and accents do not count, and quotes make a phrase."""

import re
import unicodedata

_ACCENTS = re.compile("[\u0300-\u036f]")
_TERMS = re.compile(r"""["“”„]([^"“”„]+)["“”„]|(\S+)""")


def folded(text: str) -> str:
    lower = text.casefold()
    return lower if lower.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", lower))


def terms_in(query: str) -> list[re.Pattern[str]]:
    """Returns a pattern for each word and each phrase, to be looked for in folded text."""
    terms = ((phrase or word).split() for phrase, word in _TERMS.findall(folded(query)))
    return [re.compile(r"\s+".join(map(re.escape, words))) for words in terms]
