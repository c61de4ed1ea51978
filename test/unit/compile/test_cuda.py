"""Parsing, validation and formatting of CUDA compute capabilities, with a fake nvcc."""

import random

import fake_cuda
import pytest
from fakes import write_file

from ebtf.compile import cuda
from ebtf.compile.context import BuildContext, Dependency
from ebtf.core.errors import EbtfError
from ebtf.core.source import SourceTree
from ebtf.host.gpus import Gpu

RULE_TEMPLATE = """
def compute_capabilities(repository_ctx):
    for name in get_host_environ(repository_ctx, _TF_CUDA_COMPUTE_CAPABILITIES).split(","):
        number = name.split("_")[-1]
        if not ({condition}):
            auto_configure_fail("Invalid compute capability")

LATER = unknown_to_python()
"""
# The three ways in which releases read the capabilities: (text in configure.py, directory of the rule, its condition).
RELEASES = {
    "1.11.0": (cuda.CLASSIC_VARIABLE, "third_party/gpus", 'number.replace(".", "").isdigit()'),
    "2.4.0": (f"{cuda.CLASSIC_VARIABLE} (sm|compute)", "third_party/gpus", "number.isdigit() and len(number) == 2"),
    "2.21.0": (
        f"{cuda.HERMETIC_VARIABLE} (sm|compute)",
        "third_party/xla/third_party/gpus/cuda/hermetic",
        '"f" not in number',
    ),
}


@pytest.fixture(scope="module")
def toolkit_roots(tmp_path_factory):
    """The installation directory of a fake CUDA toolkit, by MAJOR.MINOR version."""
    return {
        version.rpartition(".")[0]: fake_cuda.create_toolkit(tmp_path_factory.mktemp("cuda"), version)
        for version in ("8.0.61", "10.1.243", "11.4.1", "13.0.88")
    }


@pytest.fixture
def create_context(tmp_path, toolkit_roots, monkeypatch):
    """A factory of build contexts. A `cuda_version` that is not in `toolkit_roots` has no nvcc."""

    def create_context(version, cuda_version, *capabilities, gpu_capabilities=(), condition=None):
        configure_text, rule_directory, default_condition = RELEASES[version]
        (tmp_path / "tensorflow").mkdir()
        write_file(tmp_path / "configure.py", f"# {configure_text}\n")
        rule = RULE_TEMPLATE.format(condition=condition or default_condition)
        write_file(tmp_path / rule_directory / "cuda_configure.bzl", rule.replace("\n", "\r\n"))
        gpus = [Gpu(id="0", capability=capability) for capability in gpu_capabilities]
        monkeypatch.setattr(cuda, "get_visible_gpus", lambda: gpus)
        dependencies = {}
        if cuda_version:
            dependencies["CUDA"] = Dependency("CUDA", cuda_version, toolkit_roots.get(cuda_version, tmp_path))
        return BuildContext(
            source=SourceTree(tmp_path),
            version=version,
            env={},
            builddir=tmp_path,
            installdir=tmp_path,
            dependencies=dependencies,
            capabilities=list(capabilities),
        )

    return create_context


@pytest.mark.parametrize(
    "raw_values",
    [
        ["7.0", "8.0"],
        ["8.0,7.0"],
        ["7.0 8.0"],
        ["70;80"],
        ["sm_70", "COMPUTE_80"],
        [7.0, 8.0],
        ["\ufeff7.0, 8.0,\r\n", "80"],
    ],
)
def test_select_capabilities_normalizes_common_formats(create_context, raw_values):
    assert cuda.select_capabilities(create_context("2.4.0", "11.4", *raw_values)) == ["7.0", "8.0"]


@pytest.mark.parametrize("raw_value", ["8", "7.0.1", "volta", "7.50", "7.0+PTX", "$(true)", "-7.0", "\u0667.0"])
def test_select_capabilities_names_invalid_value_in_error(create_context, raw_value):
    with pytest.raises(EbtfError, match="is not a CUDA compute capability") as exception_info:
        cuda.select_capabilities(create_context("2.4.0", "11.4", raw_value))
    assert raw_value in str(exception_info.value)


def test_capability_parse_inverts_both_output_formats():
    rng = random.Random(1)
    for _ in range(300):
        capability = cuda.Capability(rng.randrange(1, 30), rng.randrange(10), rng.choice(["", "a", "f"]))
        assert cuda.Capability.parse(str(capability)) == capability
        assert cuda.Capability.parse(f"sm_{capability.code}") == capability


@pytest.mark.parametrize(
    ("version", "cuda_version", "raw_value", "expected"),
    [
        ("1.11.0", "10.1", "sm_70 3.0", {cuda.CLASSIC_VARIABLE: "3.0,7.0"}),
        ("2.4.0", "11.4", "8.0 7.0", {cuda.CLASSIC_VARIABLE: "sm_70,compute_80"}),
        ("2.21.0", "13.0", "10.0 9.0a 8.0", {cuda.HERMETIC_VARIABLE: "sm_80,sm_90a,compute_100"}),
        ("2.4.0", None, "invalid", {}),
    ],
)
def test_configure_variables_use_format_of_release(create_context, version, cuda_version, raw_value, expected):
    assert cuda.get_configure_variables(create_context(version, cuda_version, raw_value)) == expected


@pytest.mark.parametrize(
    ("version", "cuda_version", "raw_value", "message"),
    [
        ("2.21.0", "13.0", "7.0 8.0", r"CUDA 13.0 cannot compile for 7.0\. .*support: 7.5, 8.0, .* 10.0a, 10.3,"),
        ("2.4.0", "11.4", "9.0", r"CUDA 11.4 cannot compile for 9.0\. .*support: 3.5, .* 8.7\.$"),
        ("2.4.0", "13.0", "9.0a 10.0", r"^TensorFlow 2.4.0 cannot be built for 9.0a, 10.0\. .* 8.9, 9.0\.$"),
        ("2.4.0", "10.1", "3.0", r"^TensorFlow 2.4.0 cannot be built for 3.0\. .*support: 3.5,"),
        ("1.11.0", "8.0", "2.0", r"^TensorFlow 1.11.0 cannot be built for 2.0\. .*support: 3.0,"),
        ("1.11.0", "13.0", "9.0a 7.0", r"compile for 7.0\. TensorFlow 1.11.0 cannot be built for 9.0a\."),
    ],
)
def test_unsupported_capability_error_lists_supported_ones(create_context, version, cuda_version, raw_value, message):
    with pytest.raises(EbtfError, match=message):
        cuda.get_configure_variables(create_context(version, cuda_version, raw_value))


def test_missing_nvcc_is_named_in_error(create_context):
    with pytest.raises(EbtfError, match=r"Cannot run .*/bin/nvcc"):
        cuda.get_configure_variables(create_context("2.4.0", "12.0", "7.0"))


@pytest.mark.parametrize("condition", ["True", "starlark_only()"])
def test_patched_or_non_python_rule_accepts_capability(create_context, condition):
    assert cuda.select_capabilities(create_context("2.4.0", "13.0", "10.0", condition=condition)) == ["10.0"]


@pytest.mark.parametrize(
    ("cuda_version", "gpu_capabilities", "expected"),
    [
        ("11.4", ["8.0", "7.0", "8.0"], ["7.0", "8.0"]),
        ("10.1", [], ["3.5", "5.0", "6.0", "7.0"]),
        ("10.1", ["8.0"], ["3.5", "5.0", "6.0", "7.0"]),
        ("13.0", [], ["7.5", "8.0", "9.0"]),
    ],
)
def test_default_is_visible_gpus_or_every_generation(create_context, cuda_version, gpu_capabilities, expected):
    context = create_context("2.4.0", cuda_version, "", gpu_capabilities=gpu_capabilities)
    assert cuda.select_capabilities(context) == expected


def test_default_probes_each_generation_if_nvcc_help_lists_none(create_context, tmp_path):
    context = create_context("2.4.0", "12.0")
    nvcc_path = tmp_path / "bin/nvcc"
    write_file(nvcc_path, '#!/bin/sh\ncase $* in *35*) echo "Unsupported gpu architecture"; exit 1;; esac\n')
    nvcc_path.chmod(0o755)
    assert cuda.select_capabilities(context) == ["5.0", "6.0", "7.0", "8.0", "9.0"]
