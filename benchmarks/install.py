"""Time real eb on the miniature, with the plugin's easyblock and with EasyBuild's: python benchmarks/install.py

It needs the tools that scripts/test installs.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / name) for name in ("test", "examples")]

import field_reports
import sites
import support

TARGETS = ["//tensorflow/core/...", "//tensorflow/python/..."]


def create_site(directory, use_plugin):
    site = sites.Site(Path(directory), bazel=4, with_exclusions=False, fast_jvm=False)
    site.env["CXXFLAGS"] = "-O2"  # EasyBuild's easyblock crashes without it
    site.edit_easyconfig("        'verify_installation': False,  # it has no real ops\n", "")
    if use_plugin:
        site.set_parameters(verify_installation=False)
    else:
        site.use_easybuild_easyblock()
    return site


def time_eb(site, *options):
    start_time = time.monotonic()
    result = site.run_eb(*options)
    return time.monotonic() - start_time, result


def stop_bazel_server(site):
    """Stop the Bazel server that EasyBuild's easyblock leaves running."""
    from ebtf.bazel.client import stop_bazel

    stop_bazel(site.root / "build/TensorFlow/2.4.0/system-system-miniature/TensorFlow/bazel-root")


def measure_installations(use_plugin):
    with tempfile.TemporaryDirectory() as directory:
        site = create_site(directory, use_plugin)
        first, result = time_eb(site, "--skip-test-step")
        assert result.returncode == 0, result.stdout
        stop_bazel_server(site)
        site.set_parameters(test_targets=TARGETS, test_tag_filters_cpu="-gpu")
        assert site.run_eb("--rebuild").returncode
        stop_bazel_server(site)
        site.edit_easyconfig(repr(TARGETS), repr([*TARGETS, "-//tensorflow/python:overflow_test"]))
        again, result = time_eb(site, "--rebuild")
        assert result.returncode == 0, result.stdout
        stop_bazel_server(site)
        compile_count = len(site.get_compiled_sources(result))
        return f"first build {first:5.1f} s; after an exclusion {again:5.1f} s, {compile_count} compiles"


def measure_rejection(scenario, use_plugin):
    """Run eb up to the end of configure with the fake tools of `scenario`, and describe how it ends."""
    with tempfile.TemporaryDirectory() as directory:
        setup, site = scenario.create_site(Path(directory)), create_site(directory, use_plugin)
        if any("setup.py" in path for path in setup.files):  # it replaces the miniature's
            (site.source_directory / "tensorflow/tools/pip_package/setup.py").unlink()
            site.edit_easyconfig("sanity_pip_check = False", "")
        for path, text in setup.files.items():
            (site.source_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (site.source_directory / path).write_text(text) if path.endswith(".bzl") else site.append_to_source(
                path, text
            )
        site.write_module(
            "Bazel", "3.7.1", setup.directory, PATH="bin", PYTHONPATH="python"
        )  # eb unsets the caller's $PYTHONPATH
        for name, (version, root) in setup.modules.items():
            site.write_module(name, version, root)
            site.edit_easyconfig("\ndependencies = [", f"\ndependencies = [({name!r}, 'demo'), ")
        site.edit_easyconfig("'2.4.0'", repr(setup.version))
        site.set_parameters(**setup.parameters, prebuildopts="echo WOULD''COMPILE && exit 1; ")
        site.create_source_archive()
        start_time = time.monotonic()
        result = support.run_offline(
            *setup.launcher, *site.get_eb_command(), env={**site.env, **setup.env}, cwd=directory
        )
        seconds = time.monotonic() - start_time
        logs = "".join(path.read_text(errors="replace") for path in Path(directory).glob("tmp/eb-*/**/out.txt"))
        shutil.rmtree(site.root / "build", ignore_errors=True)
        if "WOULDCOMPILE" in logs:
            return "starts to compile"
        return f"{'rejects' if 'Preflight checks failed' in result.stdout else 'stops'} in {seconds:.1f} s"


if __name__ == "__main__":
    for name, use_plugin in {"EasyBuild": False, "plugin": True}.items():
        print(f"{name:9} {measure_installations(use_plugin)}", flush=True)
    for scenario in field_reports.SCENARIOS:
        if scenario.outcome == "reject":
            print(
                f"{scenario.name:30} plugin: {measure_rejection(scenario, True):20} "
                f"EasyBuild: {measure_rejection(scenario, False)}",
                flush=True,
            )
