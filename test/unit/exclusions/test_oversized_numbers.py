"""int() and repr() raise ValueError above 4,300 digits. That must never surface as a traceback."""

import sys

import pytest
from stored_files import FIXTURE_DIRECTORY

from ebtf.cli import main
from ebtf.core.errors import EbtfError
from ebtf.core.probe import detect_build
from ebtf.core.versions import is_in_ranges, parse_version

OVERSIZED = "9" * 5000


@pytest.mark.parametrize("key", ["tensorflow", "cuda", "gpu_capability", "cores"])
@pytest.mark.parametrize("template", ["{}", "2.{}", ">=2.4,<{}", "<={}.*"])
def test_oversized_range_in_list_names_file_and_key(key, template, exclusion_dirs, capsys):
    path = exclusion_dirs.write_entries({"targets": ["//a:b"], "when": {key: template.format(OVERSIZED)}})
    assert main(["exclusions", "list"]) == 2
    message = capsys.readouterr().err
    assert f"{path}, entry 1: when.{key}: " in message
    assert len(message) < len(str(path)) + 200


def test_range_whose_successor_exceeds_int_limit_names_file(exclusion_dirs, capsys):
    path = exclusion_dirs.write_entries({"targets": ["//a:b"], "when": {"tensorflow": "<=" + "9" * 4300}})
    assert main(["exclusions", "list", "--tensorflow=2.4"]) == 2
    assert str(path) in capsys.readouterr().err


@pytest.mark.parametrize("number", [OVERSIZED, f"0x{OVERSIZED}"], ids=["decimal", "hexadecimal"])
@pytest.mark.parametrize("template", ["format = {}", "format = 1\n{entry}when.tensorflow = [{}]"])
def test_oversized_toml_integer_names_file(template, number, exclusion_dirs, capsys):
    path = exclusion_dirs.site / "common.toml"
    path.write_text(template.format(number, entry='[[test]]\ntargets = ["//a:b"]\nreason = "Slow."\n'))
    assert main(["exclusions", "list"]) == 2
    assert f"{path} is not valid TOML" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [["list"], ["explain", "//a:b"], ["add", "//a:b", "--reason=Slow."]],
    ids=lambda arguments: arguments[0],
)
def test_oversized_version_argument_is_usage_error(arguments, exclusion_dirs, capsys):
    assert main(["exclusions", *arguments, f"--tensorflow=2.{OVERSIZED}"]) == 2
    assert "version" in capsys.readouterr().err
    assert not list(exclusion_dirs.site.iterdir())


def test_importing_easyconfig_with_oversized_version_names_file(exclusion_dirs, tmp_path, capsys):
    path = tmp_path / "TensorFlow.eb"
    path.write_text(f"name = 'TensorFlow'\nversion = '2.{OVERSIZED}'\ntest_targets = ['-//a:b']\n")
    assert main(["exclusions", "import", str(path)]) == 2
    assert str(path) in capsys.readouterr().err


@pytest.mark.parametrize("member", ['"version": "2.4.0', '"cuda": "11.4', '"capability": "8.0'])
def test_oversized_version_in_stored_results_names_file(member, exclusion_dirs, tmp_path, capsys):
    results = (FIXTURE_DIRECTORY / "interrupted/results.json").read_text()
    path = tmp_path / "results.json"
    path.write_text(results.replace(member, member + OVERSIZED))
    assert main(["triage", "--tries=0", str(path)]) == 2
    assert f"{path} is damaged" in capsys.readouterr().err


def test_oversized_version_of_imported_tensorflow_names_python(tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        f"import types\n__version__ = '2.{OVERSIZED}'\ntest = types.SimpleNamespace(is_built_with_cuda=bool)\n"
    )
    with pytest.raises(EbtfError, match="invalid build information: version") as raised:
        detect_build(sys.executable, {"PYTHONPATH": str(tmp_path)})
    assert sys.executable in str(raised.value)


def test_version_with_oversized_number_is_in_no_range():
    assert parse_version(f"2.4.{OVERSIZED}") == ()
    assert not is_in_ranges(["2.4"], f"2.4.{OVERSIZED}")


def test_version_with_timestamp_is_parsed():
    assert parse_version("2.4.20201214093000") == (2, 4, 20201214093000)
