BUILD_WHEEL_SCRIPT = """
set -e
output_directory=$PWD/$1
staging_directory=$(mktemp -d)
while read -r file name; do
    install -D "$file" "$staging_directory/$name"
done <<LIST
{}
LIST
cd "$staging_directory"
"$PYTHON_BIN_PATH" tensorflow/tools/pip_package/setup.py --quiet bdist_wheel --dist-dir "$output_directory"
"""

def _tf_wheel_impl(ctx):
    files = depset(transitive = [
        depset(transitive = [target.files, target.default_runfiles.files])
        for target in ctx.attr.source_files
    ])
    lines = ["%s %s" % (file.path, file.short_path.replace("../local_xla", "tensorflow/compiler")) for file in files.to_list()]
    wheel = ctx.actions.declare_file("wheel_house/tensorflow-2.18.1-py3-none-any.whl")
    ctx.actions.run_shell(
        inputs = files,
        outputs = [wheel],
        command = BUILD_WHEEL_SCRIPT.format("\n".join([line for line in lines if " ../" not in line])),
        arguments = [wheel.dirname],
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([wheel]))]

tf_wheel = rule(_tf_wheel_impl, attrs = {"source_files": attr.label_list(allow_files = True)})
