"""Extract from an error message or a patch the identifiers that are specific enough to search for."""

import re

MIN_IDENTIFIER_LENGTH = 8

_URL = re.compile(r"\w+://\S+")
_DIRECTORY = re.compile(r"(?<![\w@/:.+-])[\w.+-]*(?:/[\w.+-]+)*/(?=[\w.+-])")
# Bazel names the target that needed the failing one, which is the same for unrelated errors.
_DEPENDENT_TARGET = re.compile(
    r"(?:Analysis of target|referenced by|from target|^\W*Target) '?@*\w*//\S+", re.MULTILINE
)
_LABEL_PACKAGE = re.compile(r"//[\w./+-]*:|in package '[^']*'")
_MANGLED_NAME = re.compile(r"\b_Z\w+")
_TOKEN = re.compile(r"(?<![\w-])--?[A-Za-z][\w+-]*(?:=[\w+-]+)?|\b[a-z]\w*(?:-[a-z]\w*){2,}|\w+")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CHECKSUM = re.compile(r"[\da-f]{40,}")
# Names from the languages and their standard libraries, which occur in unrelated errors.
_LANGUAGE_IDENTIFIER = re.compile(
    r"\w+(?:Error|Exception|_cast|_ptr)|u?int\d+_t|basic_string|char_traits|initializer_list|static_assert|string_view"
)


def extract_identifiers(text: str) -> set[str]:
    """Return the compound names, the command line options and the checksums in `text`.

    A mangled C++ name is split into its components. URLs, directories and Bazel packages are ignored.
    """
    for pattern in (_URL, _DEPENDENT_TARGET, _LABEL_PACKAGE, _DIRECTORY):
        text = pattern.sub(" ", text)
    text = _MANGLED_NAME.sub(lambda match: " ".join(_split_mangled_name(match[0])), text)
    return {token for token in _TOKEN.findall(text) if _is_compound(token) or _CHECKSUM.fullmatch(token)}


def is_distinctive(identifier: str) -> bool:
    """Return whether `identifier` is so long that it is unlikely to occur in two unrelated errors."""
    return len(identifier) >= 18 and len(_WORD.findall(identifier)) >= 3


def _is_compound(token: str) -> bool:
    """Return whether `token` consists of several words, and is not part of C++ or Python."""
    if len(token) < MIN_IDENTIFIER_LENGTH or _LANGUAGE_IDENTIFIER.fullmatch(token):
        return False
    return len(_WORD.findall(token)) >= 2


def _split_mangled_name(symbol: str) -> list[str]:
    """Return the length-prefixed components of the mangled C++ name `symbol`."""
    components = []
    remainder = symbol
    while match := re.search(r"[1-9]\d{0,2}(?=[A-Za-z_])", remainder):
        end = match.end() + int(match[0])
        components.append(remainder[match.end() : end])
        remainder = remainder[end:]
    return components
