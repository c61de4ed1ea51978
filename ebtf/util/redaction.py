"""Masking secrets in text: recognised passwords and tokens, and every variable that is passed to Bazel by name."""

import json
import os
import re
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

# Passwords are often not percent-encoded, so one may contain any character: it ends at the last @ before a host.
_LOGIN = r"[^\s:/'\"]{0,256}:(?!//)\S{0,256}(?=@[\w\[])"
# The negative lookahead excludes a port followed by a path with @, as in host:80/a@b.
_LOGIN_IN_URL = re.compile(rf"://(?:(?![^\s:/]*:\d+/[^\s:]*(?:\s|$)){_LOGIN}|[^\s:/@]{{1,256}}(?=@))")
_PROXY_CREDENTIALS = re.compile(
    rf"(proxy(?: address)?[\"']?[\s=:]{{1,3}}[\"']?(?:\w+://)?){_LOGIN}"  # a proxy URL may omit the scheme
    r"|(proxy[._-]?pass(?:word)?=|proxy-user[ =]|proxy-authorization: \w+ )\S+",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(
    r"(?:\w*_)?(?:\w*(?:PASSWORD|PASSWD|SECRET|TOKEN|APIKEY)|\w+_PWD|PASS|PASSPHRASE|KEY|AUTH|CREDENTIALS?|JWT|PAT)(?:_\w*)?",
    re.IGNORECASE,
)
_SECRET_METADATA_NAME = re.compile(
    r"\w*(?:_(?:USER|USERNAME|NAME|TYPE|URL|FILE|DIR|PATH|METHOD|MODE)|CACHE_KEY)", re.IGNORECASE
)
MIN_SECRET_LENGTH = 8  # a shorter value, such as "true", would be found all over ordinary text
MASK = "***"
_BY_NAME_OPTION = re.compile(r"""--(test|action|host_action|repo)_env(?:=|['"]?\s+)['"]?(\w+)['"]?(?!\S)""")
# Never masked: the variables that EasyBuild's easyblock passes by name, and the search paths, module locations and
# user settings that module files and EasyBuild's log contain anyway.
_PUBLIC_VARIABLE = re.compile(
    r"PYTHONPATH|EBPYTHONPREFIXES|CUDA_(CACHE_\w+|(FORCE|DISABLE)_PTX_JIT|VISIBLE_DEVICES|DEVICE_ORDER)"
    r"|(|C|LD_LIBRARY_|LIBRARY_|C_INCLUDE_|CPLUS_INCLUDE_|PKG_CONFIG_|CMAKE_PREFIX_)PATH"
    r"|EB(ROOT|VERSION)\w+|CUDA_(HOME|ROOT|PATH)|JAVA_HOME|XLA_FLAGS|HOME|TMPDIR|USER|LANG|LC_ALL"
)
_SHELL_WORD = r"""'[^']*'(?:(?:\\'|"'")+'[^']*')*|'?[^\s'"\\]+"""
_PYTHON_STRING = r"""b?'(?:\\.|[^'\\])*'|b?"(?:\\.|[^"\\])*\""""


@dataclass(frozen=True)
class _Registry:
    """What `redact` masks. It is immutable, so that threads can read it without a lock."""

    secrets: Mapping[str, str] = field(default_factory=dict)  # each recognised secret, with a variable that holds it
    by_name_variables: frozenset[str] = frozenset()
    by_name_values: frozenset[str] = frozenset()
    public_texts: frozenset[str] = frozenset({"tensorflow TensorFlow easybuild EasyBuild installed build tree"})

    def is_maskable(self, value: str) -> bool:
        """Return whether every occurrence of `value` can be masked without damaging unrelated text."""
        return len(value) >= MIN_SECRET_LENGTH and not any(value in text for text in self.public_texts)

    @cached_property
    def secret_strings(self) -> list[str]:
        """Every encoding of the recognised secrets."""
        return self._list_maskable_encodings(self.secrets)

    @cached_property
    def by_name_strings(self) -> list[str]:
        """Every encoding of the values that were passed by name."""
        return self._list_maskable_encodings(self.by_name_values)

    @cached_property
    def assignment_pattern(self) -> re.Pattern[str]:
        """Matches a by-name variable with any value, as Bazel, a shell or EasyBuild prints it. Groups end before it."""
        name = rf"\b(?:{'|'.join(self.by_name_variables)})"
        return re.compile(
            rf"({name}=)(?:{_SHELL_WORD})|({name}': )(?:{_PYTHON_STRING})"
            rf"|((?:variable {name} (?:set to |\(value: ))|old one: {name} \(|new one: {name} \().*"
        )

    def _list_maskable_encodings(self, values: Iterable[str]) -> list[str]:
        """Return the encodings of `values` and of their lines, longest first. Logs are often masked line by line."""
        parts = {part for value in values for part in (value, *map(str.strip, value.splitlines()))}
        encodings = {encoding for part in filter(self.is_maskable, parts) for encoding in _encode_value(part)}
        return sorted(encodings, key=len, reverse=True)


_registry = _Registry()
_registry_lock = threading.Lock()  # for updates


def _encode_value(value: str) -> set[str]:
    """Return `value` as it appears unquoted, and inside the quotes of a shell, of Python and of JSON."""
    return {
        value,
        value.replace("'", "'\\''"),
        value.replace("'", "'\"'\"'"),
        re.sub(r'["$`\\]', r"\\\g<0>", value),
        repr(value)[1:-1],
        repr(f'"{value}')[2:-1],  # as part of a string that contains both kinds of quotes
        repr(value.encode(errors="replace"))[2:-1],
        json.dumps(value)[1:-1],
    }


def find_secrets(env: Mapping[str, str]) -> dict[str, str]:
    """Return `{variable: secret}` for `env`: the login in a URL, or the whole value if the name indicates a secret."""
    secrets = {}
    for name, value in env.items():
        if login := _LOGIN_IN_URL.search(value):
            secrets[name] = login[0].removeprefix("://")
        elif "proxy" in name.lower() and (login := re.match(_LOGIN, value)):
            secrets[name] = login[0]
        elif _SECRET_NAME.fullmatch(name) and not _SECRET_METADATA_NAME.fullmatch(name) and _is_plausible_secret(value):
            secrets[name] = value
    return secrets


def _is_plausible_secret(value: str) -> bool:
    return len(value) >= MIN_SECRET_LENGTH and not value.startswith(("/", "~/"))


def unregister_secrets(public_text: str) -> None:
    """Never mask a substring of `public_text`, such as an installation prefix, whichever variable contains it."""
    global _registry
    with _registry_lock:
        _registry = replace(_registry, public_texts=_registry.public_texts | {public_text})


def register_secrets(env: Mapping[str, str]) -> None:
    """Mask the secrets that `find_secrets` recognises in `env`, wherever they appear from now on."""
    global _registry
    secrets = {}
    for name, secret in find_secrets(env).items():
        # Without a colon, a login may be a plain user name, as in ssh://someone@host.
        may_be_user_name = ":" not in secret and secret != env[name]
        if not may_be_user_name:
            secrets[secret] = name
    with _registry_lock:
        _registry = replace(_registry, secrets={**_registry.secrets, **secrets})


def register_by_name_variables(option_texts: Iterable[str], env: Mapping[str, str]) -> None:
    """Mask each variable that `option_texts` (shell text or arguments) pass by name, as in --test_env=NAME.

    An assignment to such a variable is masked whatever its value. Its value in `env` is also masked anywhere else,
    if it has at least MIN_SECRET_LENGTH characters.
    """
    global _registry
    options = _BY_NAME_OPTION.findall(" ".join(option_texts))
    names = {name for _, name in options if not _PUBLIC_VARIABLE.fullmatch(name)}
    values = {env[name] for name in names if name in env}
    # An installed file may contain a build input or an existing path, but has no reason to contain another test input.
    test_names = {name for kind, name in options if kind == "test" and name in names and name in env}
    secrets = {env[name]: name for name in test_names if not os.path.exists(env[name])}
    with _registry_lock:
        _registry = replace(
            _registry,
            secrets={**_registry.secrets, **secrets},
            by_name_variables=_registry.by_name_variables | names,
            by_name_values=_registry.by_name_values | values,
        )


def get_long_secrets() -> dict[str, str]:
    """Return `{variable: secret}` for recognised secrets of at least 16 characters (12 for `user:password`).

    Shorter ones cause false matches in TensorFlow's files.
    """
    registry = _registry
    long_secrets = {}
    for secret, name in registry.secrets.items():
        min_length = 12 if ":" in secret else 16
        if len(secret) >= min_length and registry.is_maskable(secret):
            long_secrets[name] = secret
    return long_secrets


def redact(text: str) -> str:
    """Mask in `text` the by-name variables, the registered secrets, and any login in a URL or a proxy setting."""
    registry = _registry
    for string in registry.by_name_strings:
        text = text.replace(string, MASK)
    if any(name in text for name in registry.by_name_variables):
        text = registry.assignment_pattern.sub(rf"\1\2\3{MASK}", text)
    return _redact_recognised_secrets(text)


def _redact_recognised_secrets(text: str) -> str:
    if "proxy" in text.lower():  # much faster than the pattern
        text = _PROXY_CREDENTIALS.sub(rf"\1\2{MASK}", text)
    if "@" in text:
        text = _LOGIN_IN_URL.sub(f"://{MASK}", text)
    for string in _registry.secret_strings:
        text = text.replace(string, MASK)
    return text


def remove_secret_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the `variables` that may be stored: those that are not passed by name and contain no secret."""
    secret_names = find_secrets(variables).keys() | _registry.by_name_variables
    remaining = {}
    for name, value in variables.items():
        # A search path is needed even if one of its directories is the value of a by-name variable.
        mask_secrets = _redact_recognised_secrets if _PUBLIC_VARIABLE.fullmatch(name) else redact
        if name not in secret_names and mask_secrets(value) == value:
            remaining[name] = value
    return remaining
