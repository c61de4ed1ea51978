"""A test rule that runs `script` with each of `srcs` at its path in `paths`. It needs no toolchain or download."""

def _create_installed_test(ctx):
    ctx.actions.write(ctx.outputs.executable, ctx.attr.script, is_executable = True)
    files_by_path = dict(zip(ctx.attr.paths, ctx.files.srcs))
    return [DefaultInfo(runfiles = ctx.runfiles(symlinks = files_by_path))]

installed_test = rule(
    implementation = _create_installed_test,
    test = True,
    attrs = {"script": attr.string(), "paths": attr.string_list(), "srcs": attr.label_list(allow_files = True)},
)
