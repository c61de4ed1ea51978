import json
import shlex

import pytest

from ebtf.compile.cache import resume
from ebtf.suite.settings import ExecutionSettings
from ebtf.util import process, redaction


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("https_proxy", "http://me:p@ss@proxy:3128", "me:p@ss"),
        ("ALL_PROXY", "me:word@proxy:3128", "me:word"),
        ("HF_TOKEN", "hf_0123456789", "hf_0123456789"),
        ("MYSQL_PWD", "0123456789", "0123456789"),
        ("PGPASSWORD", "open sesame", "open sesame"),
        ("https_proxy", "http://proxy:3128", None),
        ("TOKENIZERS_PARALLELISM", "something", None),
        ("SSH_AUTH_SOCK", "/tmp/agent.1234", None),
        ("GIT_AUTH_USER", "easybuild", None),
        ("CI_CACHE_KEY", "2.15.1-foss-2023a", None),
    ],
)
def test_find_secrets_recognises_logins_and_secret_names(name, value, expected):
    assert redaction.find_secrets({name: value}).get(name) == expected


def test_registered_secret_is_masked_unless_part_of_public_text():
    redaction.register_secrets({"A_TOKEN": "0123456789", "B_KEY": "foss-2023a"})
    redaction.unregister_secrets("/apps/TensorFlow/2.15.1-foss-2023a")
    assert redaction.redact("x0123456789y foss-2023a") == "x***y foss-2023a"


@pytest.mark.parametrize(
    ("option_text", "expected"),
    [
        ("--test_env=A --action_env B --repo_env='C' '--host_action_env=D'", {"A", "B", "C", "D"}),
        ("--test_env=NAME=1 --action_env='NAME=a b' --test_env=NAME= --copt=-DNAME", set()),
    ],
)
def test_only_options_without_value_pass_variables_by_name(option_text, expected):
    env = dict.fromkeys(["A", "B", "C", "D", "NAME"], "1")
    redaction.register_by_name_variables([option_text], env)
    assert env.keys() - redaction.remove_secret_variables(env).keys() == expected


def test_installed_files_are_searched_for_by_name_test_inputs_only(tmp_path):
    env = {"LICENCE": "/0123456789abcdef", "DATA": str(tmp_path), "CXXFLAGS": "-O2 -march=native"}
    redaction.register_by_name_variables(["--test_env=LICENCE --test_env=DATA --action_env=CXXFLAGS"], env)
    assert redaction.get_long_secrets().keys() == {"LICENCE"}


@pytest.mark.parametrize("value", ["s3cret", "it's s3cret", 'a "s3cret\'s" \\', "/s3cret/value", "s3cret\ns3cret"])
@pytest.mark.parametrize("is_value_known", [True, False])
def test_assignment_to_by_name_variable_is_masked_whatever_its_value(value, is_value_known):
    redaction.register_by_name_variables(["--repo_env=NAME"], {"NAME": value} if is_value_known else {})
    bazel_quoted = "'" + value.replace("'", "'\\''") + "'"
    for text in (f"NAME={bazel_quoted} \\ OTHER=1", f"export NAME={shlex.quote(value)}; OTHER=1"):
        assert "s3cret" not in redaction.redact(text)
        assert redaction.redact(text).endswith(" OTHER=1")
    assert redaction.redact(str({"NAME": value, "OTHER": "1"})) == "{'NAME': ***, 'OTHER': '1'}"


def test_easybuild_log_of_changed_by_name_variable_is_masked():
    redaction.register_by_name_variables(["--test_env=NAME"], {})
    line = "Environment variable NAME set to new (previous value: 'old')"
    assert redaction.redact(line) == "Environment variable NAME set to ***"


@pytest.mark.parametrize("encode", [str, repr, json.dumps, shlex.quote, lambda value: repr(value.encode())])
def test_by_name_value_is_masked_in_every_encoding(encode):
    value = 'it\'s a "s3cret" \\ m\u00fcller'
    redaction.register_by_name_variables(["--test_env=NAME"], {"NAME": value})
    assert "s3cret" not in redaction.redact(encode(value))


def test_short_or_public_by_name_value_leaves_other_text_unchanged():
    env = {"LEVEL": "1", "SCRATCH": "/scratch/builds", "PYTHONPATH": "/software/lib/python"}
    redaction.unregister_secrets("/scratch/builds/TensorFlow")
    redaction.register_by_name_variables([f"--action_env={name}" for name in env], env)
    text = "1 failed in /scratch/builds/TensorFlow with PYTHONPATH=/software/lib/python"
    assert redaction.redact(text) == text


def test_remove_secret_variables_drops_by_name_variables_and_retains_search_paths():
    env = {"PIN": "1234", "TOOL": "/software/tool", "COPY": "/software/tool", "PATH": "/software/tool/bin", "A": "1234"}
    redaction.register_by_name_variables(["--action_env=PIN --action_env=TOOL --action_env=PATH"], env)
    assert redaction.remove_secret_variables(env).keys() == {"PATH", "A"}


def test_settings_do_not_store_by_name_variable_of_build_dependency():
    settings = ExecutionSettings(options={"cpu": "--test_env=LICENCE --test_arg=$TOOL"})
    assert settings.with_variables({"LICENCE": "1234", "TOOL": "/tool"}).variables == {"TOOL": "/tool"}


def test_logged_command_masks_secret_with_nested_quotes():
    redaction.register_secrets({"A_TOKEN": "it's a s3cret"})
    lines = []
    with process.log_commands(lines.append):
        process.run_command(["true", shlex.quote("it's a s3cret")], timeout=60)
    assert "***" in lines[0]
    assert "s3cret" not in lines[0]


def test_resume_directory_with_bazel_logs_is_private(tmp_path):
    with resume.acquire_build_directory(tmp_path / "build", tmp_path) as resume_directory:
        assert resume_directory.path.stat().st_mode & 0o077 == 0
