"""`eb --sysroot`, and the probes of the C library, on a real glibc 2.12."""

import re
import subprocess

import fakes
import pytest
import support
from sites import Site

from ebtf.core.records import Status

TRIPLE = "x86_64-conda-linux-gnu"


def copy_old_sysroot(directory):
    """Copy conda-forge's sysroot to `directory`, without its change that makes libc.so link librt."""
    subprocess.run(["cp", "--archive", support.get_tool_path(f"old-sysroot/{TRIPLE}/sysroot"), directory], check=True)
    script = directory / "usr/lib64/libc.so"
    script.write_text(script.read_text().replace("AS_NEEDED ( /lib64/librt.so.1 )", ""))
    return directory


def create_compiler(sysroot, root):
    """Create GCC and binutils in `root` that use `sysroot` by default, as at a site that builds with --sysroot."""
    programs = support.get_tool_path("old-sysroot/bin")
    for name in ("gcc", "g++", "cpp"):
        fakes.write_file(root / "bin" / name, f'#!/bin/sh\nexec {programs}/{TRIPLE}-{name} --sysroot={sysroot} "$@"\n')
        (root / "bin" / name).chmod(0o755)
    for name in ("ar", "as", "ld", "ld.bfd", "ld.gold", "nm", "objcopy", "objdump", "strip"):
        (root / "bin" / name).symlink_to(programs / f"{TRIPLE}-{name}")
    return root


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    sysroot = copy_old_sysroot(tmp_path / "sysroot")
    site.write_module("GCC", "8.5.0", create_compiler(sysroot, tmp_path / "gcc"), PATH="bin")
    site.edit_easyconfig("('Bazel', 'demo')", "('Bazel', 'demo'), ('GCC', 'demo')")
    # Python comes from this machine, so the programs must run on this machine's glibc.
    site.env.update(EASYBUILD_SYSROOT=sysroot, EASYBUILD_RPATH_FILTER=f"/lib.*,/usr.*,{sysroot}.*")
    (sysroot / "usr/bin/env").symlink_to("/usr/bin/env")
    return site


def test_sysroot_without_env_program_is_rejected_before_first_extension(site):
    (site.root / "sysroot/usr/bin/env").unlink()
    result = site.assert_rejected("sysroot/usr/bin/env, which does not exist")
    assert "installing extension" not in result.stdout


def test_old_glibc_gets_librt_and_libdl(site):
    result = site.assert_success()
    assert "-lrt: added, because clock_gettime does not link without it" in result.stdout
    assert "-ldl: added, because dladdr does not link without it" in result.stdout
    assert site.load_records()["kernels_test"].status is Status.PASSED
    assert site.module_file.exists()
    (library,) = site.prefix.rglob("libkernels.so")
    symbols = support.run_offline("readelf", "--dyn-syms", "--wide", library).stdout
    assert re.findall(r"(?:clock_gettime|dladdr)@(\S+)", symbols) == ["GLIBC_2.2.5"] * 2


def test_disabling_required_librt_is_rejected(site):
    site.set_parameters(with_librt=False)
    site.assert_rejected("clock_gettime does not link without -lrt")
