# Functions that install real components under $EBTF_TOOLS. Each does nothing if its component is there.
repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export EBTF_TOOLS=${EBTF_TOOLS:-$repo/.tools}
python_version=$(<"$repo/.python-version")  # the newest for which TensorFlow has a wheel
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
[ "$(id -u)" != 0 ] || export EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES=1

# install_once NAME COMMAND...: run COMMAND to fill $dir, unless the component NAME is complete.
install_once() {
    local dir=$EBTF_TOOLS/$1
    [ ! -e "$dir/.complete" ] || return 0
    echo "Installing $1 in $dir"
    rm -rf "$dir"
    mkdir -p "$EBTF_TOOLS"
    run_quietly "${@:2}"
    touch "$dir/.complete"
}

# run_quietly COMMAND...: run COMMAND, and print its output only if it fails.
run_quietly() {
    local log=$EBTF_TOOLS/setup-$BASHPID.log status
    set +e
    (set -e; "$@") >"$log" 2>&1 </dev/null
    status=$?
    set -e
    [ $status = 0 ] || { tail -n 30 "$log" >&2; echo "A set-up step failed. Its log is $log" >&2; exit 1; }
    rm "$log"
}

install_from_conda() {
    [ -n "$conda" ] || { echo "This needs micromamba, mamba or conda on PATH, to install: ${*:2}"; return 1; }
    flock "$EBTF_TOOLS/conda.lock" "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

install_from_debian() {
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    dpkg -s "$@" >/dev/null 2>&1 && return
    command -v apt-get >/dev/null || { echo "Install these with your package manager: $*"; return 1; }
    $sudo apt-get update
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$@"
}

# install_conda_bazel VERSION [PACKAGE...]
install_conda_bazel() {
    local program=$dir/conda/bin/bazel options=
    install_from_conda "$dir/conda" "bazel=$1" "${@:2}"
    if [ -e "$program-real" ]; then
        # Its helpers find their libraries only where conda put them, and Bazel requires their modification times to be in the future.
        program=$program-real options=--install_base=$(echo "$dir"/conda/share/bazel/install/*)
        find "${options#*=}" -exec touch --no-dereference --date='+10 years' {} +
    fi
    mkdir "$dir/bin"
    printf '#!/bin/bash\nexport JAVA_HOME=%q\n[ "$1" = --version ] || set -- %s "$@"\nexec %q "$@"\n' \
        "$dir/conda/lib/jvm" "${options:+$(printf %q "$options")}" "$program" >"$dir/bin/bazel"
    chmod +x "$dir/bin/bazel"
}

install_oldest_bazel() {
    [ -z "$conda" ] || { install_conda_bazel 4.0.0 openjdk=11; return; }
    install_from_debian bazel-bootstrap
    mkdir -p "$dir/bin"
    # Debian's Bazel does not report its version.
    printf '#!/bin/bash\n[ "$1" != --version ] || exec echo bazel %s\nexec /usr/bin/bazel "$@"\n' \
        "$(dpkg-query --show --showformat='${Version}' bazel-bootstrap | cut -d+ -f1)" >"$dir/bin/bazel"
    chmod +x "$dir/bin/bazel"
}

# install_warm_bazel MAJOR_VERSION: that Bazel, unpacked once and with a class data archive, so that it starts faster.
install_warm_bazel() {
    local original=$EBTF_TOOLS/bazel-$1 install_base
    install_base=$(sed -n 's/.*--install_base=\([^ ]*\).*/\1/p' "$original/bin/bazel")
    install_base=${install_base:-$dir/install}
    mkdir -p "$dir/bin"
    cp -r "$repo/examples/miniature" "$dir/workspace"
    cd "$dir/workspace"
    local startup=(--install_base="$install_base" --host_jvm_args=-XX:TieredStopAtLevel=1)
    local training=("$repo/scripts/offline" "$original/bin/bazel" --output_user_root="$dir/root" "${startup[@]}"
        --batch --host_jvm_args=-XX:DumpLoadedClassList="$dir/classes.txt")
    # The test may fail: only the list of loaded classes matters.
    "${training[@]}" test --keep_going --build_event_json_file="$dir/events.json" //tensorflow/core:all || true
    "$original/conda/lib/jvm/bin/java" -Xshare:dump -cp "$install_base/A-server.jar" \
        --add-opens=java.base/java.lang=ALL-UNNAMED \
        -XX:SharedClassListFile="$dir/classes.txt" -XX:SharedArchiveFile="$dir/classes.jsa"
    # The JVM logs to stdout, which would corrupt the output of `bazel --batch query`.
    startup+=(--host_jvm_args=-XX:SharedArchiveFile="$dir/classes.jsa" --host_jvm_args=-Xlog:disable)
    printf '#!/bin/bash\n[ "$1" = --version ] || set -- %s"$@"\nexec %q "$@"\n' \
        "$(printf '%q ' "${startup[@]}")" "$original/bin/bazel" >"$dir/bin/bazel"
    chmod +x "$dir/bin/bazel"
}

install_lmod() {
    if [ -n "$conda" ]; then
        install_from_conda "$dir" lmod
        ln -s "$dir"/lmod/lmod/libexec "$dir/libexec-lmod"
    else
        install_from_debian lmod
        mkdir "$dir"
        ln -s /usr/share/lmod/lmod/libexec "$dir/libexec-lmod"
    fi
}

# install_foreign_python DEBIAN_ARCHITECTURE ARCHITECTURE: conda-forge's Python for another CPU, to run under QEMU.
# Its C libraries are those of Debian's Python, unpacked.
install_foreign_python() {
    local options=(-oAPT::Architecture="$1" -oAPT::Architectures="$1" -oDir::State::Lists="$dir/lists"
        -oDir::State::status=/dev/null -oDir::Cache="$dir/cache" -oDebug::NoLocking=1)
    mkdir -p "$dir"/{lists,cache/archives}/partial "$dir/root/proc"
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --yes --download-only --no-install-recommends python3
    for package in "$dir"/cache/archives/*.deb; do dpkg -x "$package" "$dir/root"; done
    find "$dir/root" -type l -lname '/*' -exec sh -c 'ln -sfn "$1$(readlink "$0")" "$0"' {} "$dir/root" \;
    # Given a package's address, conda installs that package alone.
    flock "$EBTF_TOOLS/conda.lock" "$conda" search --json --override-channels --channel conda-forge --platform "linux-$2" "python=$python_version" |
        grep -Eo '[^"]+/python-[^"]+_cp[0-9]+\.conda' | sort --version-sort | tail -n 1 >"$dir/address"
    install_from_conda "$dir/conda" --platform "linux-$2" "$(<"$dir/address")"
    printf '#!/bin/bash\nexec qemu-%s-static -L %q %q "$@"\n' "$2" "$dir/root" "$dir/conda/bin/python" >"$dir/python"
    chmod +x "$dir/python"
}

# install_conda_python VERSION REQUIREMENT...
install_conda_python() {
    install_from_conda "$dir" "python=$1" pip
    "$dir/bin/python" -m pip install "${@:2}"
}

# create_venv REQUIREMENT...
create_venv() {
    python3 -m venv "$dir" || { install_from_debian python3-venv; python3 -m venv "$dir"; }
    "$dir/bin/python" -m pip install "$@"
}

# The environment of the plugin: from python3 if that is new enough, and otherwise from conda.
install_project_python() {
    if python3 -c "import sys; sys.exit(sys.version_info < (${python_version/./, }))"; then
        create_venv setuptools wheel
    else
        install_conda_python "$python_version" setuptools wheel
    fi
}

# The Python module of the miniature's site. It is small, because each build fingerprints its packages.
install_site_python() {
    create_venv setuptools wheel packaging
    "$dir/bin/python" -O -m compileall -q "$dir/lib"  # eb runs pip with -O
}

install_newest_tensorflow() {
    local packages=(tensorflow-cpu 'numpy<2.6')  # with NumPy 2.6, TensorFlow 2.22 cannot be imported
    if [ -n "$conda" ]; then
        install_conda_python "$python_version" "${packages[@]}"
    else
        create_venv "${packages[@]}"
    fi
}

# PyDarshan's C library, from the wheel for the last Python that has one.
install_darshan_util() {
    python -m pip install --target "$dir" --python-version 3.12 --only-binary=:all: --no-deps darshan
    mkdir "$dir/lib"
    ln -s "$dir"/darshan.libs/libdarshan-util* "$dir/lib/libdarshan-util.so"
}

# install_project ENVIRONMENT [EXTRAS [--editable]]: from a wheel of the checkout as it is now, as users get it.
install_project() {
    local python=$EBTF_TOOLS/$1/bin/python
    rm -rf "$repo/build"
    "$python" -m pip uninstall --yes easybuild-tensorflow
    "$python" -m pip install "${@:3}" "$repo${2:-}"
}

install_basics() {
    mkdir -p "$EBTF_TOOLS"
    PATH=$PATH:/usr/sbin:/sbin command -v ip >/dev/null || run_quietly install_from_debian iproute2
    command -v g++ >/dev/null || run_quietly install_from_debian g++
    install_once python install_project_python
    install_once bazel-4 install_oldest_bazel
    install_once lmod install_lmod
    echo "Installing easybuild-tensorflow"
    run_quietly install_project python "${1:-}"
    export PATH=$EBTF_TOOLS/python/bin:$EBTF_TOOLS/lmod/libexec-lmod:$PATH LMOD_CMD=$EBTF_TOOLS/lmod/libexec-lmod/lmod
    unset MODULEPATH "${!EASYBUILD_PREFIX@}" EBTF_EXCLUSIONS EBTF_CACHE
    # Containers often set this. eb runs Python with -O, so it would compile EasyBuild and pip again at every call.
    unset PYTHONDONTWRITEBYTECODE
}
