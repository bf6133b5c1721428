"""RE2's regular expressions, in Python's syntax. What would mean something else is refused."""

import re

from tilert.errors import ModelError, UnsupportedError
from tilert.process_state import NO_WARNINGS

_ESCAPE = r"\\x\{[0-9a-fA-F]{1,6}\}|\\."
_TOKEN = re.compile(
    rf"""\\Q(?P<quoted>.*?)(?:\\E|\Z)
    | \[(?P<set>\^?+\]?+(?:\[:\^?\w+:\]|\\.|[^\]])*+)\]
    | (?P<unclosed>\[)
    | (?P<group>\A\(\?[is]+\) | \(\?[is]*(?:-[is]+)?: | \(\?P<)
    | (?P<foreign>\(\? | [*+?]\+ | \{{\d+,?\d*\}}\+)
    | \{{, | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(rf"\[:\^?\w+:\]|{_ESCAPE}|.", re.DOTALL)

_OUTSIDE_SETS = {
    "$": r"\Z",
    "{,": r"\{,",
    r"\A": r"\A",
    r"\z": r"\Z",
    r"\b": r"(?a:\b)",
    r"\B": r"(?!(?a:\b))",
}
_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\s": r" \t-\n\f-\r",
    r"\S": r"\x0b\x00-\x08\x0e-\x1f!-\U0010ffff",
    r"\w": "_0-9A-Za-z",
    r"\W": r"`\x00-/:-@\[-^{-\U0010ffff",
}
"""They know ASCII alone. Each ends in a range, so that a hyphen after it is a hyphen."""


def compile_pattern(pattern: str) -> re.Pattern[str]:
    translated = _TOKEN.sub(_token, pattern)
    try:
        with NO_WARNINGS:  # Python warns of "--" in a set, though it reads that as RE2 does.
            return re.compile(translated)
    except re.error as error:
        raise _invalid(pattern, error.msg) from None
    except (OverflowError, ValueError):
        raise _invalid(pattern, "a count of repetitions is too large") from None
    except RecursionError:
        raise _invalid(pattern, "its groups nest too deeply") from None


def _token(match: re.Match[str]) -> str:
    token = match[0]
    if match["quoted"] is not None:
        return re.escape(match["quoted"])
    if match["set"] is not None:
        return f"[{_MEMBER.sub(lambda member: _member(member[0]), match['set'])}]"
    if match["unclosed"]:  # Going on would search the rest of the pattern from each further "[".
        raise _invalid(match.string, "a set lacks its closing bracket")
    if match["foreign"]:
        raise _refusal(token)
    if token in _CLASSES:
        return f"[{_CLASSES[token]}]"
    return token if match["group"] else _OUTSIDE_SETS.get(token) or _member(token)


def _member(token: str) -> str:
    if token in _CLASSES:
        return _CLASSES[token]
    if token.startswith(r"\x{"):
        return rf"\U{token[3:-1]:0>8}"
    if len(token) == 1 or (token[0] == "\\" and (token[1] in "afnrtvx" or not token[1].isalnum())):
        return token
    raise _refusal(token)


def _invalid(pattern: str, reason: str) -> ModelError:
    return ModelError(f"{pattern!r:.200} is not a regular expression: {reason}")


def _refusal(token: str) -> UnsupportedError:
    return UnsupportedError(f'tilert does not support "{token}" in a pattern; write it another way')
