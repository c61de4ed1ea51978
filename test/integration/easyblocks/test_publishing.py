"""What users get is what was tested, at the same paths, and only once every step has passed."""

import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
import zipfile

import fakes
import pytest
import support
from sites import ORDINARY_USER
from wheel_site import WheelSite

from ebtf.core.installation import Installation
from ebtf.publish.manifest import Manifest, compute_digests, compute_signature
from ebtf.util.files import save_json

REVALIDATION_MESSAGE = "validating the installation, as the module sets untested values of"
PRINT_PREFIX = """#include <stdio.h>
#include <string.h>
int main(void) { char path[999]; strcpy(path, PREFIX "/data"); return puts(path), !fopen(path, "r"); }
"""
WRITE_ARCHIVES = """import sys, zipfile
for name, method in ("stored.zip", zipfile.ZIP_STORED), ("deflated.egg", zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(f"{sys.argv[1]}/{name}", "w", method) as archive:
        archive.writestr("path", f"{sys.argv[1]}/data")
"""
# Copies each input as fpm does, with its SOURCE=DESTINATION syntax, and makes a tar file of the result.
FAKE_FPM = """#!/bin/bash
[ "$1" != --version ] || exec echo 1.17.0
mkdir root
for input in "${@: -3}"; do
    source=${input%%=*} destination=root/${input#*=}
    mkdir -p "$(dirname "$destination")" && cp -aT "$source" "$destination" || exit
done
tar -C root -cf tensorflow.tar .
"""


@pytest.fixture
def site(tmp_path):
    return WheelSite(tmp_path)


@pytest.fixture
def published_site(site):
    """A site that has published edition 1, and whose next build would be edition 2."""
    site.assert_success()
    site.set_edition(2)
    return site


def use_fpm(site, script):
    fakes.write_file(site.root / "bin/fpm", script)
    (site.root / "bin/fpm").chmod(0o755)
    site.env["PATH"] = f"{site.root}/bin:{os.environ['PATH']}"
    return ["--package", "--package-type=tar"]


def test_files_that_contain_installdir_work_after_publishing(site):
    (site.root / "program.c").write_text(PRINT_PREFIX)
    (site.root / "archives.py").write_text(WRITE_ARCHIVES)
    commands = [
        f"""gcc -O2 '-DPREFIX="%(installdir)s"' {site.root}/program.c -o %(installdir)s/program""",
        f"python {site.root}/archives.py %(installdir)s && echo content > %(installdir)s/data",
    ]
    site.set_parameters(postinstallcmds=commands)
    site.assert_success()

    assert site.run_with_module("cat $($EBROOTTENSORFLOW/program)") == "content"
    for name in ("stored.zip", "deflated.egg"):
        with zipfile.ZipFile(site.prefix / name) as archive, open(archive.read("path")) as data_file:
            assert data_file.read() == "content\n"


def test_external_link_to_installdir_always_leads_to_published_build(site):
    link = site.root / "current"
    site.set_parameters(postinstallcmds=[f"ln -sfn %(installdir)s {link}"])
    site.assert_success()
    assert link.readlink() == site.prefix
    (lazy_module,) = link.glob("lib/*/site-packages/tensorflow/lazy.py")
    assert lazy_module.read_text() == "edition = 1\n"

    site.set_edition(2)
    site.set_parameters(sanity_check_commands=[f"cp {lazy_module} {site.root}/during; test -e {site.root}/sane"])
    site.assert_rejected("Sanity check failed", "--rebuild")
    assert (site.root / "during").read_text() == lazy_module.read_text() == "edition = 1\n"

    (site.root / "sane").touch()
    site.assert_success("--module-only", "--rebuild")
    assert lazy_module.read_text() == "edition = 2\n"


def test_rebuild_replaces_alias_link_and_keeps_its_target(site):
    other_prefix = site.root / "software/TensorFlow/2.3.0"
    other_text = f'local root = "{other_prefix}"\n'
    other_prefix.mkdir(parents=True)
    fakes.write_file(site.module_file.with_name("2.3.0.lua"), other_text)
    site.module_file.symlink_to("2.3.0.lua")
    site.assert_success("--rebuild", "--remove-ghost-install-dirs")

    assert not site.module_file.is_symlink()
    assert site.module_file.with_name("2.3.0.lua").read_text() == other_text
    assert other_prefix.is_dir()


def test_set_gid_and_sticky_bits_are_set_on_created_directories(site):
    shutil.rmtree(site.root / "modules/all/snappy")
    site.assert_success("--set-gid-bit", "--sticky-bit", "--installpath-software=new/software", "--set-default-module")

    prefix = site.root / "new/software/TensorFlow" / site.prefix.name
    directories = [*prefix.parents[:2], prefix, prefix / "easybuild", prefix / ".builds", site.module_file.parent]
    bits = stat.S_ISGID | stat.S_ISVTX
    assert [directory for directory in directories if directory.stat().st_mode & bits != bits] == []
    assert site.module_file.with_name("default").resolve() == site.module_file
    assert (site.root / "modules/base/TensorFlow" / site.module_file.name).readlink() == site.module_file


def test_failing_tests_script_keeps_old_build_until_module_only_passes_it(published_site):
    site = published_site
    script = site.root / "test.sh"
    script.write_text("#!/bin/sh\ngrep -r 'edition = 2' $EBROOTTENSORFLOW/lib/ && test -e ${0%/*}/fixed\n")
    script.chmod(0o755)
    site.set_parameters(tests=[str(script)])
    site.assert_rejected("in testcases step", "--rebuild")
    site.assert_rejected("in testcases step", "--module-only", "--rebuild")
    assert site.evaluate_with_module("tf.edition") == site.evaluate_expression("tf.edition") == "1"

    (site.root / "fixed").touch()
    site.assert_success("--module-only", "--rebuild")
    assert site.evaluate_with_module("tf.edition") == site.evaluate_expression("tf.edition") == "2"


def test_module_only_publishes_patches_log_and_package_of_failed_run(site):
    (site.root / "sources/site.txt").write_text("a patch that is copied\n")
    site.set_parameters(postinstallpatches=[("site.txt", ".")], sanity_check_commands=[f"test -e {site.root}/fixed"])
    site.assert_rejected("Sanity check failed")

    (site.root / "fixed").touch()
    site.assert_success("--module-only", *use_fpm(site, FAKE_FPM))
    assert (site.prefix / "easybuild/site.txt").read_text() == "a patch that is copied\n"
    assert sum("Sanity check failed" in log.read_text() for log in site.prefix.glob("easybuild/*.log")) == 1
    assert (site.root / "packages/tensorflow.tar").exists()


def test_read_only_build_that_fails_after_permissions_step_keeps_its_log(site):
    site.launcher = ORDINARY_USER
    site.set_parameters(tests=["/bin/false"])
    site.assert_rejected("in testcases step", "--read-only-installdir")
    assert list(site.latest_build.glob("easybuild/*.log"))


def test_failed_build_has_no_log_if_site_keeps_logs_outside_prefix(site):
    site.set_parameters(tests=["/bin/false"])
    site.assert_rejected("in testcases step", f"--logfile-format={site.root}/logs,easybuild-%(name)s.log")
    assert not list(site.latest_build.glob("easybuild/*.log"))


def test_failing_package_step_keeps_old_build(published_site):
    options = use_fpm(published_site, '#!/bin/sh\n[ "$1" = --version ]\n')
    published_site.assert_rejected("in package step", "--rebuild", *options)
    assert published_site.evaluate_with_module("tf.edition") == "1"


def test_failing_post_module_hook_keeps_old_build(published_site):
    hook = published_site.write_hooks("def post_module_hook(self):\n    raise OSError('site hook')\n")
    published_site.assert_rejected("site hook", "--rebuild", hook)
    assert published_site.evaluate_with_module("tf.edition") == "1"


def test_package_contains_module_and_only_new_build(published_site):
    site = published_site
    old_build = site.published_build
    site.assert_success("--rebuild", *use_fpm(site, FAKE_FPM))
    build_name = site.published_build.name
    shutil.rmtree(site.prefix)
    site.module_file.unlink()
    subprocess.run(["tar", "-C", "/", "--skip-old-files", "-xf", site.root / "packages/tensorflow.tar"], check=True)

    assert site.evaluate_with_module("tf.edition") == site.evaluate_expression("tf.edition") == "2"
    assert [path.name for path in site.prefix.glob(".builds/*") if path.is_dir(follow_symlinks=False)] == [build_name]
    assert old_build.resolve() == site.published_build


def test_running_job_keeps_its_files_through_two_rebuilds(published_site):
    site = published_site
    code = "import tensorflow as tf; print(flush=True); input(); from tensorflow import lazy; print(lazy.edition)"
    script = f'eval "$($LMOD_CMD bash load TensorFlow)" && exec python -Bc {shlex.quote(code)}'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["bash", "-c", script], env={**os.environ, **site.variables}, cwd="/", **pipes) as job:
        job.stdout.readline()
        site.assert_success("--rebuild")
        site.assert_success("--rebuild", "--stop=module")
        assert job.communicate(b"\n")[0] == b"1\n"
    assert site.evaluate_with_module("tf.edition") == "2"


@pytest.mark.parametrize("syntax", ["Lua", "Tcl"])
def test_unloading_after_rebuild_removes_paths_of_old_build(site, syntax):
    site.assert_success(f"--module-syntax={syntax}")
    rebuild = shlex.join(["env", "-u", "EBROOTTENSORFLOW", *map(str, site.get_eb_command(f"--module-syntax={syntax}"))])
    rebuild += " --rebuild --detect-loaded-modules=purge --check-ebroot-env-vars=ignore >&2"
    script = f"echo $EBROOTTENSORFLOW; {rebuild}; module unload TensorFlow; env | grep -c /.builds/ || true"
    assert site.run_with_module(script, **site.env).split() == [str(site.prefix), "0"]


def test_skip_validates_package_that_shadows_dependency(site):
    site.use_operators("1", "a + b")
    site.enable_tests()
    site.assert_success()
    site.add_extension("shadow", {"shadow.py": "", "operators.py": "def add(a, b):\n    return a - b\n"})
    site.assert_rejected("math_ops_test", "--skip", "--rebuild")
    assert site.evaluate_with_module("__import__('operators').add(2, 1)") == "3"


def test_skip_publishes_file_written_through_absolute_link(site):
    site.set_parameters(postinstallcmds=["mkdir %(installdir)s/data && ln -s %(installdir)s/data %(installdir)s/link"])
    site.assert_success()
    old_build = site.published_build
    site.add_extension("extra", {"extra.py": ""}, preinstallopts="touch %(installdir)s/link/new && ")
    site.assert_success("--skip", "--rebuild")

    assert (site.prefix / "link/new").exists()
    assert list((old_build / "data").iterdir()) == []
    assert len(list(site.prefix.glob("easybuild/*.log"))) == 2


def test_skip_rejects_extension_that_writes_secret(published_site):
    site = published_site
    site.add_extension("extra", {"extra.py": ""}, preinstallopts="printenv HF_TOKEN > %(installdir)s/token && ")
    site.assert_rejected("$HF_TOKEN in token", "--skip", "--rebuild", HF_TOKEN="hf_0123456789abcdef")
    assert not (site.prefix / "token").exists()


def test_module_only_validates_changed_dependency(site):
    site.use_operators("1", "a + b")
    site.enable_tests()
    assert REVALIDATION_MESSAGE not in site.assert_success().stdout
    module_text = site.module_file.read_text()
    assert REVALIDATION_MESSAGE not in site.assert_success("--module-only", "--force").stdout

    site.use_operators("2", "a - b")
    site.assert_rejected("math_ops_test", "--module-only", "--rebuild")
    assert site.module_file.read_text() == module_text

    site.assert_success("--module-only", "--rebuild", "--skip-test-step")
    assert list(site.load_records()) == ["math_ops_test"]
    assert "/operators/1" in (site.prefix / "ebtf/installation.json").read_text()

    site.use_operators("3", "b + a")
    assert f"{REVALIDATION_MESSAGE} PYTHONPATH" in site.assert_success("--module-only", "--rebuild").stdout
    stored_variables = json.loads((site.prefix / "ebtf/installation.json").read_text())["variables"]
    assert "/operators/3" in stored_variables["PYTHONPATH"]


def test_module_changed_by_post_module_hook_is_validated(published_site):
    site = published_site
    fakes.write_file(site.root / "broken/tensorflow.py", "raise ImportError('shadowed')")
    line = f'prepend_path("PYTHONPATH", "{site.root}/broken")'
    hook = site.write_hooks(f"def post_module_hook(self):\n    print({line!r}, file=open(self.mod_filepath, 'a'))\n")
    site.assert_rejected("ImportError: shadowed", "--rebuild", hook)
    assert site.evaluate_with_module("tf.edition") == "1"


def test_footer_that_reads_root_variable_needs_no_second_validation(site):
    site.set_parameters(modluafooter='setenv("SITE_DATA", os.getenv("EBROOTTENSORFLOW") .. "/data")')
    assert REVALIDATION_MESSAGE not in site.assert_success().stdout


def test_rebuild_on_easybuild_5_0_is_validated_once(tmp_path):
    site = WheelSite(tmp_path, easybuild=support.get_tool_path("easybuild-5.0"))
    site.assert_success()
    site.set_edition(2)
    assert REVALIDATION_MESSAGE not in site.assert_success("--rebuild").stdout
    assert site.evaluate_with_module("tf.edition") == "2"


def test_module_only_validates_added_flag_but_not_maintainers_own(published_site):
    site = published_site
    save_json(site.prefix / "ebtf/module.json", 1, {"flags": {"XLA_FLAGS": "--stored"}, "defaults": {}})
    installation = Installation.load(site.prefix)
    installation.variables["XLA_FLAGS"] = "--stored"
    installation.save()
    Manifest(compute_digests(site.published_build, site.layout), "").save(site.published_build)
    assert REVALIDATION_MESSAGE not in site.assert_success("--module-only", "--rebuild", XLA_FLAGS="--own").stdout
    site.set_parameters(modextravars={"XLA_FLAGS": "--added"})
    assert f"{REVALIDATION_MESSAGE} XLA_FLAGS" in site.assert_success("--module-only", "--rebuild").stdout


def test_rebuild_in_other_syntax_names_module_that_keeps_old_build(published_site):
    result = published_site.assert_success("--rebuild", "--module-syntax=Tcl")
    assert f"{published_site.module_file} still loads an earlier build" in result.stdout


def test_module_only_validates_installation_of_another_easyblock(site):
    site.edit_easyconfig("TensorFlowWheelBundle", "PythonBundle")
    site.assert_success()
    site.edit_easyconfig("PythonBundle", "TensorFlowWheelBundle")
    next(site.prefix.glob("lib/*/site-packages/tensorflow/__init__.py")).write_text("raise ImportError('damaged')")
    site.assert_rejected("ImportError: damaged", "--module-only", "--force")


@pytest.mark.parametrize("writer", ["test", "sanity check", "hook"])
def test_file_changed_after_installation_is_rejected_by_name(site, writer):
    command = f"echo >> $(ls {site.latest_build}/lib/*/site-packages/tensorflow/lazy.py)"
    options = ["--ignore-test-failure"]
    if writer == "test":
        site.enable_tests()
        site.use_operators("1", f"__import__('os').system({command!r}) + a + b")
    elif writer == "sanity check":
        site.set_parameters(sanity_check_commands=[command])
    else:
        options.append(site.write_hooks(f"import os\ndef post_permissions_hook(self):\n    os.system({command!r})\n"))
    result = site.assert_rejected("site-packages/tensorflow/lazy.py. Nothing was published", *options)
    assert "Changed since the tests" in result.stdout
    assert not site.module_file.exists()


def test_multi_deps_is_rejected_before_installing(site):
    site.edit_easyconfig("dependencies = [('Python', SYS_PYTHON_VERSION)]", "multi_deps = {'Python': ['3.13', '3.14']}")
    for version in ("3.13", "3.14"):
        fakes.write_file(site.root / "modules/all/Python" / version, "#%Module\n")
    site.assert_rejected("multi_deps is not supported")
    assert not site.prefix.exists()


def test_flat_installation_is_converted_and_upstream_can_install_over_it(site):
    site.edit_easyconfig("TensorFlowWheelBundle", "PythonBundle")
    site.assert_success()
    site.edit_easyconfig("PythonBundle", "TensorFlowWheelBundle")
    site.set_edition(2)
    site.assert_success("--rebuild")
    assert site.evaluate_with_module("tf.edition") == site.evaluate_expression("tf.edition") == "2"
    assert len(list(site.prefix.glob("easybuild/*.log"))) == 1

    site.edit_easyconfig("TensorFlowWheelBundle", "PythonBundle")
    assert (
        "host installation"
        not in site.assert_success("--module-only", "--rebuild", "--remove-ghost-install-dirs").stdout
    )
    assert site.evaluate_with_module("tf.edition") == "2"
    site.set_edition(3)
    site.assert_success("--rebuild")
    assert site.evaluate_with_module("tf.edition") == "3"
    assert not (site.prefix / ".builds").exists()


def test_failed_build_of_release_0_2_0_is_validated_and_published(published_site):
    site = published_site
    staging_path = site.prefix.with_name(".new-26414373fa")  # as release 0.2.0 named it
    failed_directory = site.layout.get_auxiliary_path("failed")
    shutil.copytree(site.published_build, failed_directory, symlinks=True)
    (lazy_module,) = failed_directory.glob("lib/*/site-packages/tensorflow/lazy.py")
    # That release hashed each file and link as if it named the prefix.
    lazy_module.write_text(f"edition = 2  # {site.prefix}\n")
    digests = {**compute_digests(failed_directory, site.layout), "link": f"-> {site.prefix}/lib"}
    Manifest(digests, compute_signature(site.layout)).save(failed_directory)
    (failed_directory / "link").symlink_to(staging_path / "lib")
    lazy_module.write_text(f"edition = 3  # {staging_path}\n")
    site.assert_rejected("tensorflow/lazy.py. Rebuild", "--module-only", "--rebuild")

    lazy_module.write_text(f"edition = 2  # {staging_path}\n")
    assert REVALIDATION_MESSAGE not in site.assert_success("--module-only", "--rebuild").stdout
    assert site.evaluate_with_module("__import__('tensorflow.lazy').lazy.edition") == "2"
    assert (site.prefix / "link").resolve() == site.published_build / "lib"

    site.assert_success("--skip", "--rebuild")
    assert (site.prefix / "link").resolve() == site.published_build / "lib"


def test_read_only_installation_is_rebuilt_and_extended_by_ordinary_user(site):
    site.launcher = ORDINARY_USER
    site.assert_success("--read-only-installdir")
    site.set_edition(2)
    site.assert_success("--read-only-installdir", "--rebuild")
    site.add_extension("extra", {"extra.py": "value = 5"})
    site.assert_success("--read-only-installdir", "--rebuild", "--skip")

    assert site.evaluate_with_module("tf.edition, __import__('extra').value") == "2 5"
    paths = [site.prefix, *site.prefix.rglob("*")]
    paths = [path for path in paths if path.suffix != ".md"]  # EasyBuild leaves its test report writable
    assert [path for path in paths if not path.is_symlink() and path.stat().st_mode & stat.S_IWUSR] == []


def test_manifest_and_secret_scan_fit_into_limited_address_space(tmp_path):
    for index in range(5):
        with (tmp_path / f"lib{index}.so").open("wb") as library:
            library.truncate(300 << 20)
    code = """import resource, sys
from pathlib import Path
from ebtf.publish import layout, manifest
resource.setrlimit(resource.RLIMIT_AS, (290 << 20, 290 << 20))
directory = Path(sys.argv[1])
print(len(manifest.compute_digests(directory, layout.InstallLayout(prefix=directory, module_file=directory))))
print(list(manifest.find_files_with_secrets(directory, {"TOKEN": "0123456789abcdef"})))
"""
    result = support.run_offline(sys.executable, "-c", code, tmp_path, env={"MALLOC_ARENA_MAX": 1})
    assert result.stdout.split() == ["5", "[]"], result.stderr
