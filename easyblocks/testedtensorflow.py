"""TensorFlow from source. "The base class" below is EasyBuild's easyblock, whose configuration this one overrides."""

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from easybuild.easyblocks.tensorflow import EB_TensorFlow
from easybuild.tools.build_log import EasyBuildError, print_warning
from easybuild.tools.config import build_option, source_paths
from easybuild.tools.environment import setvar, unset_env_vars
from easybuild.tools.filetools import copy_file
from easybuild.tools.hooks import SANITYCHECK_STEP
from easybuild.tools.modules import get_software_root, get_software_version
from easybuild.tools.run import RunShellCmdError, run_shell_cmd

from easybuild.easyblocks import tensorflow as base_module
from easybuild.easyblocks.generic.tensorflowinstallation import TensorFlowInstallation
from ebtf.bazel.client import Bazel
from ebtf.bazel.options import remove_targets
from ebtf.compile import cuda, downloads, server, syslibs
from ebtf.compile.analysis import Analysis
from ebtf.compile.build import Compilation, configure_build
from ebtf.compile.cache.disk_cache import DiskCache
from ebtf.compile.config import get_requested_instructions, read_configure_results, update_environment
from ebtf.compile.context import BuildContext, Dependency, Finding
from ebtf.compile.fetching import fetch_downloads
from ebtf.compile.jobs import describe_job_count
from ebtf.compile.packaging import disable_wheel_compression
from ebtf.compile.prebuild import PreparedCommand, run_prebuildopts
from ebtf.core.environment import get_module_variables
from ebtf.core.errors import EbtfError
from ebtf.core.results import BuildInfo, RunResults
from ebtf.core.source import SourceTree, get_wheel_target
from ebtf.diagnose.context import DiagnosisContext, normalize_module_name
from ebtf.diagnose.diagnosis import diagnose_log
from ebtf.easybuild import compat, hook, parameters
from ebtf.easybuild.build_log import BuildLog
from ebtf.preflight import check_wheel
from ebtf.preflight.checks import run_precompile_checks, run_preflight_checks
from ebtf.suite.parameters import TestParameters
from ebtf.suite.runner.device import BuildTree
from ebtf.validation import validate_new_build

NO_NETWORK = re.compile(r"URL fetch failure|urlopen error|Network is unreachable")
EXTRA_ARGUMENTS = "@EXTRA_ARGUMENTS@"  # a placeholder in the captured `bazel build` command


class TestedTensorFlow(TensorFlowInstallation, EB_TensorFlow):
    """Build and install TensorFlow, stand-alone or in a TensorFlowBundle, and test the installation."""

    compilation: Compilation
    analysis: Analysis | None = None  # None unless this run compiles
    bazel_command: PreparedCommand  # `bazel build`, as prebuildopts would start it
    target_opts: list[str]
    system_libs_info: tuple[list[str], list[str], list[str]]

    @staticmethod
    def extra_options() -> dict[str, list]:
        """Return the base class's parameters and the plugin's."""
        return {**EB_TensorFlow.extra_options(), **hook.get_extra_options()}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.silent = build_option("silent")  # an extension lacks it, and the base class needs it in a dry run
        super().__init__(*args, **kwargs)
        bundle = self.master if self.is_extension else self
        if not isinstance(bundle, TensorFlowInstallation):
            raise EasyBuildError("A bundle with TestedTensorFlow in it needs: easyblock = 'TensorFlowBundle'")
        self.bundle = bundle
        self.pending_modules: list[str] = []

    @property
    def tensorflow(self) -> TestedTensorFlow:
        """The easyblock that installs TensorFlow itself, which is this one."""
        return self

    @contextlib.contextmanager
    def unpack_source(self) -> Iterator[TestedTensorFlow]:
        """Yield this easyblock, whose source EasyBuild's own steps have unpacked."""
        yield self

    def create_build_context(self) -> BuildContext:
        """Return the description of this build, from the easyconfig, EasyBuild's options and the environment."""
        self.prepare_python()
        direct_names = self.cfg.dependency_names()
        dependencies = {}
        for name in {*direct_names, "CUDA", "CUDAcore", "OpenSSL", "Abseil", "binutils", "libxcrypt"}:
            root = get_software_root(name)
            if root or name in direct_names:
                version = get_software_version(name) or ""
                dependencies[name] = Dependency(name, version, Path(root) if root else None, name in direct_names)
        skips_sanity_check = build_option("skip_sanity_check") or SANITYCHECK_STEP in self.bundle.cfg["skipsteps"]
        return BuildContext(
            source=SourceTree(Path(self.start_dir)),
            version=self.version,
            env=dict(os.environ),
            builddir=Path(self.builddir),
            installdir=Path(self.installdir),
            dependencies=dependencies,
            pending_modules=self.pending_modules,
            patches=self._get_patch_names(),
            robot_path=self._get_robot_path(),
            python=self.python_cmd,
            cc=os.getenv("CC_SEQ") or os.getenv("CC") or "gcc",
            cxx=os.getenv("CXX_SEQ") or os.getenv("CXX") or "g++",
            capabilities=self._get_requested_capabilities(),
            debug=bool(self.toolchain.options.get("debug")),
            jobs=self.cfg.parallel,
            has_explicit_job_count=bool(build_option("parallel")),
            job_array=parameters.read_build_job_array(self.cfg),
            verify_installation=parameters.is_verification_enabled(self.cfg),
            shell_prefix=f"{self.cfg['preconfigopts']} {self.cfg['prebuildopts']}".strip(),
            buildopts=self.cfg["buildopts"],
            extensions=self.bundle.other_extensions,
            runtime_environment=self.bundle.dependencies_environment,
            sanity_pip_check=bool(self.bundle.cfg["sanity_pip_check"]) and not skips_sanity_check,
            unversioned_packages=self.bundle.get_unversioned_packages(),
            pip_downloads_requirements=not self.bundle.cfg.get_ref("exts_list"),
            **{name: self.cfg[name] for name in ("with_jemalloc", "with_librt", "with_libdl", "jvm_max_memory")},
        )

    def get_test_parameters(self) -> TestParameters:
        """Return the test parameters."""
        skipped = self.skips_tests or self.bundle.skips_tests
        return parameters.read_test_parameters(self.cfg, skipped, build_option("ignore_test_failure"))

    def run_preflight_checks(self) -> list[Finding]:
        """Run the preflight checks, and return their findings."""
        if incompatibilities := list(compat.find_incompatibilities()):
            return incompatibilities
        context = self.create_build_context()
        unknown_names = [name for name in self.options if name not in self.cfg] if self.is_extension else []
        findings = [
            *parameters.check_site_configuration(
                context, self.get_test_parameters, unknown_names, self.extra_options()
            ),
            *run_preflight_checks(context),
        ]
        if not get_software_version("Bazel"):  # the base class requires the module, even if Bazel is on PATH
            findings.append(Finding("Bazel", "No Bazel module is loaded.", "Add Bazel to builddependencies."))
        return [*findings, *check_wheel.check_shebang(build_option("env_for_shebang"), build_option("sysroot") or "")]

    def configure_step(self) -> None:
        """Run the preflight checks, compute the build configuration, and run the base class's configure step."""
        os.environ.setdefault("CXXFLAGS", "-O2")  # the base class needs it, and the system toolchain sets none
        if self.dry_run:
            self._configure_dry_run()
            return
        if self.bundle.skip or not self.is_extension:  # a bundle has checked by now, unless its step was skipped
            self.bundle.raise_on_fatal_findings(self.run_preflight_checks())
        self._filter_paths()
        with self._use_stable_paths():
            self._run_configure(self._create_final_context())

    @contextlib.contextmanager
    def _use_stable_paths(self) -> Iterator[None]:
        """Replace the paths that differ from run to run, in the environment and `installdir`.

        Bazel repeats an action whose environment has changed. These paths are the temporary directories of
        EasyBuild's RPATH wrappers, and the build's own directory, whose name is its ID.
        """
        build_directory = self.installdir
        transaction = self.bundle.transaction
        stable_path = str(transaction.stable_build_path) if transaction else build_directory
        search_path = os.environ["PATH"]
        setvar(
            "PATH", self.bundle.resume_directory.install_wrappers(search_path, DiskCache.from_environment(os.environ))
        )
        _replace_in_environment(build_directory, stable_path)
        try:
            with compat.patch_attribute(self, "installdir", stable_path):
                yield
        finally:
            _replace_in_environment(stable_path, build_directory)
            setvar("PATH", search_path)

    def _create_final_context(self) -> BuildContext:
        """Return the build context with the environment in which Bazel runs."""
        context = self.create_build_context()
        if self.is_extension:  # the earlier extensions are installed by now
            paths = [os.path.join(self.installdir, self.pylibdir), context.runtime_environment.get("PYTHONPATH")]
            context.runtime_environment = {
                **context.runtime_environment,
                "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            }
        return context

    def _run_configure(self, context: BuildContext) -> None:
        """Compute the build configuration for `context`, run ./configure, and set `self.compilation` to the result."""
        bundle = self.bundle
        rpath_settings = repr([build_option(name) for name in ("rpath", "rpath_filter", "rpath_override_dirs")])
        build_config = configure_build(context, rpath_settings, self.cfg["buildopts"], bundle.print_message)
        build_config = replace(build_config, build=bundle.annotate_build(build_config.build))
        self.compilation = Compilation(
            config=build_config,
            resume_directory=bundle.resume_directory,
            log_file=Path(tempfile.mkdtemp(), "analysis.log"),  # outlives a failed run, as EasyBuild's own files do
            print_message=bundle.print_message,
        )
        self.cfg.parallel = build_config.job_count
        if not context.capabilities:  # otherwise the base class prints a default that is not in use
            self.cfg["cuda_compute_capabilities"] = build_config.build.capabilities
            self.cfg.generate_template_values()

        # The base class sets its variables and runs ./configure in one call, so these are prepended to that command.
        plugin_variables = {**cuda.get_configure_variables(context), "TF_NEED_NGRAPH": os.getenv("TF_NEED_NGRAPH", "0")}
        exports = shlex.join(f"{key}={value}" for key, value in plugin_variables.items())
        self.cfg["preconfigopts"] = f"export {exports} && {self.cfg['preconfigopts']}"
        with self._diagnose_failure("./configure"):
            super().configure_step()
        if getattr(self, "output_user_root_dir", "") != str(bundle.resume_directory.bazel_root):
            raise compat.create_incompatibility_error("the configure step does not call setup_build_dirs")
        build_config, stored_variables = read_configure_results(build_config)
        build_config = replace(build_config, job_count=self.cfg.parallel)  # the base class has a maximum of its own
        bundle.print_message(describe_job_count(context, build_config.job_count))
        self.compilation = replace(self.compilation, config=build_config)
        for note in build_config.system_libs.describe_selection(build_config.build.system_libs):
            bundle.print_message(note)
        for key, value in {**plugin_variables, **stored_variables}.items():
            setvar(key, value)

    def _configure_dry_run(self) -> None:
        """Set the attributes that the base class needs to print its build command. A dry run has no source tree."""
        self.dry_run_msg("  run the preflight checks; choose system libraries, jemalloc, -lrt and -ldl by probing")
        self.cfg["start_dir"] = self.start_dir or os.path.join(self.builddir, "tensorflow")
        self.setup_build_dirs()
        self.python_cmd = "python"
        self.pylibdir = "lib/pythonX.Y/site-packages"
        self.binutils_bin_path = ""
        self.system_libs_info = ([], [], [])
        self.target_opts = []
        self._with_cuda = "CUDA" in self.cfg.dependency_names()
        run_shell_cmd(f"{self.cfg['preconfigopts']} ./configure {self.cfg['configopts']}")

    def _filter_paths(self) -> None:
        """Apply `path_filter`. The base class's filter would keep a path that only one of two patterns matches.

        CPLUS_INCLUDE_PATH is moved to CPATH. Bazel would put its modules' headers before those of bundled libraries.
        """
        if include_path := os.getenv("CPLUS_INCLUDE_PATH"):
            setvar("CPATH", os.pathsep.join(filter(None, [os.getenv("CPATH"), include_path])))
            unset_env_vars(["CPLUS_INCLUDE_PATH"], verbose=False)
        for name in ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH"):
            if self.cfg["path_filter"] and name in os.environ:
                paths = os.environ[name].split(os.pathsep)
                patterns = self.cfg["path_filter"]
                remaining = [path for path in paths if not any(pattern in path for pattern in patterns)]
                setvar(name, os.pathsep.join(remaining))
        self.cfg["path_filter"] = []

    def setup_build_dirs(self) -> None:
        """Put Bazel's output root and home in the resume directory."""
        super().setup_build_dirs()
        if not self.dry_run:
            self.output_user_root_dir = str(self.bundle.resume_directory.bazel_root)
            self.home_dir = str(self.bundle.resume_directory.recreate_subdirectory("home"))

    def verify_system_libs_info(self) -> None:
        """Do nothing: the library names are read from the source tree, so there is no table to compare."""

    def get_system_libs(self) -> tuple[list[str], list[str], list[str]]:
        """Set the system libraries' variables, and return their names, include and library directories."""
        libs: syslibs.SystemLibs = self.compilation.config.system_libs
        for key, value in libs.env.items():
            setvar(key, value)
        return libs.used, libs.include_dirs, libs.library_dirs

    def handle_jemalloc(self) -> None:
        """Set `with_jemalloc` from the build configuration."""
        self.cfg["with_jemalloc"] = self.compilation.config.workarounds.jemalloc

    def patch_crosstool_files(self) -> None:
        """Patch Bazel's toolchain files, which a dry run does not have."""
        if not self.dry_run:
            super().patch_crosstool_files()

    def build_step(self) -> None:
        """Capture the commands of the base class's build step, analyse the build, and run them."""
        if self.dry_run:
            super().build_step()
            return
        assert self.bundle.transaction
        with self._use_stable_paths():
            tree, packaging_commands = self._prepare_build()
            context = self.compilation.config.context
            preconfigopts = context.shell_prefix.removesuffix(self.cfg["prebuildopts"].strip()).strip()
            self.bundle.raise_on_fatal_findings(run_precompile_checks(replace(context, shell_prefix=preconfigopts)))
            download_caches = downloads.get_download_caches(source_paths())
            self.analysis = analysis = self.compilation.analyse_build(tree, self.get_test_parameters(), download_caches)
            disable_wheel_compression(context, Path(self.home_dir))
            self.compilation.plan_shards(analysis, self.bundle.transaction.layout.prefix)
            self.compilation.compile_wheel(
                analysis,
                partial(self._run_build_commands, packaging_commands, analysis.download_variables),
                self.bundle.transaction.layout.get_auxiliary_path("share"),
            )

    def _prepare_build(self) -> tuple[BuildTree, list[compat.ShellCommand]]:
        """Run prebuildopts, and set `self.bazel_command`. Return its build tree, and the commands that follow it."""
        resume_directory = self.bundle.resume_directory
        setvar(*downloads.DISABLE_URL_CANONICAL_ID)
        download_options = downloads.prepare_repository_cache(source_paths(), resume_directory.path)
        build_command, *packaging_commands = self._capture_build_commands()
        command = self._run_prebuildopts(build_command)
        self.compilation.validate_outputs()

        plugin_options = [*download_options, *self.compilation.config.bazel_options]
        if self.bundle.transaction and build_option("rpath"):
            # The RPATH wrappers link each binary against this build's lib directory, which Bazel cannot see.
            # The linker ignores this option, which only makes links, and no compile, depend on the build's ID.
            plugin_options.append(f"--linkopt=-DEBTF_BUILD={self.bundle.transaction.build_directory.name}")
        self.target_opts += map(shlex.quote, plugin_options)
        argv = _replace_placeholder(command.argv, [*plugin_options, EXTRA_ARGUMENTS])

        command_index = argv.index("build")
        bazel = Bazel(
            Path(self.start_dir),
            resume_directory.bazel_root,
            command.env,
            startup_options=[option for option in argv[1:command_index] if "--output_user_root=" not in option],
            common_options=download_options,
            shell_prefix=command.shell_prefix,
        )
        arguments = remove_targets(argv[command_index + 1 :], get_wheel_target(self.version))
        options = [argument for argument in arguments if not argument.startswith(EXTRA_ARGUMENTS)]
        if server.BATCH_OPTION not in self.cfg.get("bazel_startup_opts", []):
            bazel = server.prefer_server(bazel, self.compilation.log_file)
            if server.BATCH_OPTION not in bazel.startup_options:
                argv = [argument for argument in argv if argument != server.BATCH_OPTION]
        self.bazel_command = replace(command, argv=argv)
        return BuildTree(bazel, options), packaging_commands

    def _capture_build_commands(self) -> list[compat.ShellCommand]:
        """Return the shell commands of the base class's build step without running them. The first is `bazel build`."""
        self.target_opts.append(EXTRA_ARGUMENTS)
        commands = compat.capture_commands(super().build_step)
        self.target_opts.remove(EXTRA_ARGUMENTS)
        first_text = commands[0].text if commands else ""
        if EXTRA_ARGUMENTS not in first_text or not first_text.startswith(self.cfg["prebuildopts"]):
            raise compat.create_incompatibility_error("the build step runs no `bazel build` with target_opts")
        return commands

    def _run_prebuildopts(self, build_command: compat.ShellCommand) -> PreparedCommand:
        """Run the prebuildopts of `build_command`, update `self.compilation`, and return the rest of the command."""
        prebuildopts = self.cfg["prebuildopts"]
        with self._diagnose_failure("prebuildopts"):
            command = run_prebuildopts(
                prebuildopts,
                build_command.text.removeprefix(prebuildopts),
                build_command.env,
                Path(self.start_dir),
                partial(run_shell_cmd, env=build_command.env, work_dir=build_command.working_directory),
            )
        if prebuildopts.strip():
            config = self.compilation.config
            config = update_environment(config, command.apply_changes(config.context.env))
            self.compilation = replace(self.compilation, config=config)
        return command

    def _run_build_commands(
        self, packaging_commands: list[compat.ShellCommand], variables: dict[str, str], extra_arguments: list[str]
    ) -> None:
        """Run `bazel build` with `extra_arguments`, and then `packaging_commands`, with further `variables`."""
        bazel_command = self.bazel_command
        argv = _replace_placeholder(bazel_command.argv, extra_arguments)
        text = f"{bazel_command.shell_prefix} {shlex.join(argv)}".strip()
        with self._diagnose_failure("The build"):
            run_shell_cmd(text, env={**bazel_command.env, **variables}, work_dir=self.start_dir)
            for command in packaging_commands:
                env = {**command.env, **variables, "HOME": self.home_dir}  # as in Bazel's actions
                run_shell_cmd(command.text, env=env, work_dir=command.working_directory)

    @contextlib.contextmanager
    def _diagnose_failure(self, description: str) -> Iterator[None]:
        """Convert a failed command into an EbtfError that starts with `description` and shows its root cause."""
        try:
            yield
        except RunShellCmdError as error:
            log = Path(error.out_file)
            explanation = (
                downloads.describe_failed_downloads(log)
                or diagnose_log(log, self._create_diagnosis_context())
                or f"Log: {log}"
            )
            raise EbtfError(f"{description} failed.\n{explanation}") from None

    def _get_patch_names(self) -> set[str]:
        """Return the file names of the applied patches, without ".patch"."""
        return {Path(patch["path"]).stem for patch in self.patches}

    def _get_robot_path(self) -> list[Path]:
        """Return the directories in which EasyBuild looks for patches: the easyconfig's, and the robot path."""
        easyconfig_directories = [Path(self.bundle.cfg.path).parent] if self.bundle.cfg.path else []
        return [*easyconfig_directories, *map(Path, build_option("robot_path") or [])]

    def _create_diagnosis_context(self) -> DiagnosisContext:
        """Return the facts about this build that a failed command's log does not contain."""
        context = DiagnosisContext.from_environment(self.version, os.environ)
        context.dependencies.update(normalize_module_name(other.name) for other in self.bundle.other_extensions)
        context.patches = self._get_patch_names()
        context.robot_path = self._get_robot_path()
        context.uses_rpath = bool(build_option("rpath"))
        context.filters_ld_library_path = "LD_LIBRARY_PATH" in (build_option("filter_env_vars") or [])
        context.settings = " ".join([*getattr(self, "target_opts", []), self.cfg["buildopts"]])
        return context

    def fetch_downloads(self) -> tuple[Path, list[str]]:
        """Run Bazel's analysis. Return the download cache directory, and the downloads that could not be stored."""
        if not (cache_directory := downloads.create_download_cache(source_paths())):
            raise EbtfError(f"Cannot write to {source_paths()[0]}. Put a writable directory first in --sourcepath.")
        os.environ.setdefault("CXXFLAGS", "-O2")
        self.bundle.raise_on_fatal_findings(list(compat.find_incompatibilities()))
        self._filter_paths()
        with self._use_stable_paths():
            self._run_configure(self._create_final_context())
            tree, _ = self._prepare_build()
        download_caches = downloads.get_download_caches(source_paths())
        compilation = self.compilation
        return cache_directory, fetch_downloads(
            compilation.config,
            tree,
            self.get_test_parameters(),
            cache_directory,
            download_caches,
            compilation.log_file,
        )

    def test_step(self) -> None:
        """Do nothing: the tests run later, on the installation."""

    def describe_tests(self) -> list[str]:
        """Return the lines in which a dry run describes the tests."""
        return self.get_test_parameters().describe_dry_run(self.version, "CUDA" in self.cfg.dependency_names())

    def validate_tensorflow(self) -> RunResults | None:
        """Verify and test TensorFlow if this run has compiled it, and return None otherwise."""
        if not self.analysis:
            return None
        compilation = self.compilation
        build_config = compilation.config
        bazel = self.analysis.tree.bazel
        test_env = self.bazel_command.get_test_environment(bazel.env, self.cfg["pretestopts"])
        tree = replace(self.analysis.tree, bazel=replace(bazel, env=test_env))
        initial_env = self.bazel_command.initial_env
        configured_context = replace(build_config.context, env=initial_env)  # its $CXXFLAGS went into ./configure
        instructions = get_requested_instructions(configured_context, self.analysis.options)
        build = replace(build_config.build, instructions=instructions)
        with self.bundle.use_runtime_environment() as runtime_config:
            build_variables = {
                name: value.replace(str(build_config.context.installdir), self.installdir)
                for name, value in get_module_variables(self.bundle.initial_environ, initial_env).items()
            }
            config = replace(
                runtime_config,
                build_variables=build_variables,
                max_parallel_tests=build_config.job_count,
                build_records=[compilation.times_file],
            )
            with compilation.track_inputs():  # the tests of the build tree may still have to be compiled
                return validate_new_build(Path(self.installdir), build, config, self.analysis.selection, tree)

    def get_expected_build(self) -> BuildInfo:
        """Return the build that EasyBuild's easyblock produces from this easyconfig, to audit a module it installed."""
        dependencies = self.cfg.dependency_names()
        libraries_by_module, _ = base_module.get_system_libs_for_version(self.version)
        # EasyBuild 5.0 names one module for a library, and later releases several.
        modules = {name: [key] if isinstance(key, str) else key for key, name in libraries_by_module.items()}
        libs = [name for name in sorted(modules) if not dependencies.isdisjoint(modules[name])]
        log = BuildLog.load(Path(os.getenv("EBROOTTENSORFLOW") or self.bundle.installdir))
        # The base class uses any loaded CUDA module, including that of a toolchain such as fosscuda.
        has_cuda_module = "CUDA" in dependencies or hasattr(self.toolchain, "COMPILER_CUDA_MODULE_NAME")
        cuda = os.getenv("EBVERSIONCUDA", "") if has_cuda_module or log.variables.get("TF_NEED_CUDA") == "1" else ""
        explicit_libs = syslibs.parse_system_libs(self.cfg["preconfigopts"])
        capabilities = (log.get_capabilities() or self._get_requested_capabilities()) if cuda else []
        has_other_flags = self.toolchain.options.get("debug") or "CC_OPT_FLAGS" in self.cfg["preconfigopts"]
        bazel_options = re.sub("['\"]", "", self.cfg["buildopts"]).split()
        return BuildInfo(
            self.version,
            python="python",
            location="",
            cuda=cuda,
            capabilities=capabilities,
            system_libs=explicit_libs or libs,
            instructions=[] if has_other_flags else log.get_instructions(bazel_options, os.environ),
        )

    def unpack_test_source(self) -> SourceTree:
        """Fetch, unpack and patch TensorFlow alone."""
        self.cfg["exts_list"] = []
        for step in (self.fetch_step, self.checksum_step, self.make_builddir, self.extract_step, self.patch_step):
            step()
        self.guess_start_dir()
        return SourceTree(Path(self.start_dir))

    def _get_requested_capabilities(self) -> list[str]:
        """Return the CUDA compute capabilities from the command line, or else from the easyconfig."""
        capabilities = build_option("cuda_compute_capabilities") or self.cfg["cuda_compute_capabilities"] or []
        return [capabilities] if isinstance(capabilities, str) else list(capabilities)

    def sanity_check_step(self) -> tuple[bool, str]:
        """Run the base class's sanity check without its MNIST tutorials, and then the easyconfig's test_script.

        The tutorials need a network, and the verification trains models instead.
        """
        if not self.is_extension and not self.sanity_check_module_loaded:
            self.sanity_check_load_module()  # otherwise the base class uses the Python that runs EasyBuild
        runtest = self.cfg["runtest"]
        self.cfg["runtest"] = False
        environment = dict(os.environ)
        result = super().sanity_check_step()
        if runtest and self.test_script:
            # A copy, because beside the easyconfigs a tensorflow.py would be imported instead.
            script = os.path.join(tempfile.mkdtemp(), os.path.basename(self.test_script))
            copy_file(self.test_script, script)
            script_result = run_shell_cmd(f"python {shlex.quote(script)}", env=environment, fail_on_error=False)
            if script_result.exit_code and NO_NETWORK.search(script_result.output[-2000:]):
                print_warning(f"{self.cfg['test_script']} did not run: it cannot download its data.", log=self.log)
            elif script_result.exit_code:
                explanation = diagnose_log(Path(script_result.out_file)) or script_result.output[-2000:]
                raise EbtfError(f"{self.cfg['test_script']} failed.\n{explanation}")
        return result


def _replace_placeholder(argv: list[str], arguments: list[str]) -> list[str]:
    """Return `argv` with `arguments` in place of EXTRA_ARGUMENTS."""
    index = argv.index(EXTRA_ARGUMENTS)
    return [*argv[:index], *arguments, *argv[index + 1 :]]


def _replace_in_environment(old_path: str, new_path: str) -> None:
    """Replace `old_path` with `new_path` in the value of every environment variable."""
    for name, value in list(os.environ.items()):
        if old_path in value:
            setvar(name, value.replace(old_path, new_path), verbose=False)
