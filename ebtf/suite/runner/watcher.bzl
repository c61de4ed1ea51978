"""An executable for --run_under. It starts watch_build_tree_test.sh, and adds the runfiles of the site's `wrapper`."""

def _create_test_watcher(ctx):
    runfiles = ctx.runfiles(files = ctx.files.srcs)
    wrapper_path = "-"
    if ctx.attr.wrapper:
        wrapper_path = ctx.executable.wrapper.short_path
        runfiles = runfiles.merge(ctx.runfiles(files = [ctx.executable.wrapper]))
        runfiles = runfiles.merge(ctx.attr.wrapper[DefaultInfo].default_runfiles)
    script = """#!/bin/sh
root=$TEST_SRCDIR/$TEST_WORKSPACE
exec /bin/bash "$root/%s/watch_build_tree_test.sh" "$root/%s" "$@"
""" % (ctx.label.package, wrapper_path)
    ctx.actions.write(ctx.outputs.executable, script, is_executable = True)
    return [DefaultInfo(runfiles = runfiles)]

test_watcher = rule(
    implementation = _create_test_watcher,
    executable = True,
    attrs = {
        "srcs": attr.label_list(allow_files = True),
        "wrapper": attr.label(executable = True, allow_files = True, cfg = "target"),
    },
)
