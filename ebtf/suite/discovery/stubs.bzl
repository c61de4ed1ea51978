"""Stubs for the symbols that TensorFlow's BUILD files load from external repositories. They are never analysed.

A public name that stubs.py lists in _IMPLEMENTED_SYMBOLS is the name of the symbol that it replaces.
"""

STUBBED_TEST_TAG = "ebtf-unlisted-test"

def declare_empty_target(*args, **kwargs):
    """Replaces a rule or macro: declares an empty target if `kwargs` has a name. Returns an empty list."""
    name = kwargs.get("name")
    if type(name) == "string" and not native.existing_rule(name):
        native.cc_library(name = name)
    return []

def declare_stubbed_test(name, **_kwargs):
    """Replaces a macro that declares tests: declares the target `name` with a tag, so that ebtf can report it."""
    native.cc_library(name = name, tags = [STUBBED_TEST_TAG])

def if_disabled(_if_true = [], if_false = [], *_args, **kwargs):
    """Replaces a function such as if_cuda, for a build without that feature: returns `if_false`."""
    return kwargs.get("otherwise", kwargs.get("no_cuda", if_false))

def if_enabled(if_true = [], *_args, **_kwargs):
    """Replaces a function such as if_not_windows: returns `if_true`."""
    return if_true

def if_system_lib(_library, _if_true, if_false = []):
    return if_false

def if_not_system_lib(_library, if_true, _if_false = []):
    return if_true

def return_false(*_args, **_kwargs):
    return False

def _return_no_providers(_target, _ctx):
    return []

empty_aspect = aspect(implementation = _return_no_providers)

def requirement(name):
    return "@pypi_%s//:pkg" % name.replace("-", "_")

def gpu_test_tags():
    return ["local"]

# The remaining definitions reimplement parts of bazel_skylib.

def _expand_choices(choices):
    expanded_choices = {}
    for key, value in choices.items():
        conditions = key if type(key) == "tuple" else [key]
        for condition in conditions:
            expanded_choices[condition] = value
    return expanded_choices

def _select_with_or(choices, no_match_error = ""):
    return select(_expand_choices(choices), no_match_error = no_match_error)

selects = struct(config_setting_group = declare_empty_target, with_or = _select_with_or, with_or_dict = _expand_choices)

def _merge_dicts(*dictionaries, **kwargs):
    return dict([item for dictionary in dictionaries for item in dictionary.items()], **kwargs)

dicts = struct(add = _merge_dicts)

def _join_paths(*parts):
    return "/".join([part.rstrip("/") for part in parts if part])

def _get_dirname(path):
    return path.rpartition("/")[0]

def _get_basename(path):
    return path.rpartition("/")[2]

def _split_extension(path):
    stem, dot, extension = path.rpartition(".")
    return (stem, dot + extension) if stem and "/" not in extension else (path, "")

def _replace_extension(path, extension):
    return _split_extension(path)[0] + extension

paths = struct(
    basename = _get_basename,
    dirname = _get_dirname,
    join = _join_paths,
    replace_extension = _replace_extension,
    split_extension = _split_extension,
)

def _make_set(items = []):
    return {item: None for item in items}

def _to_list(items):
    return list(items)

def _contains(items, item):
    return item in items

def _subtract_sets(first, second):
    return {item: None for item in first if item not in second}

def _intersect_sets(first, second):
    return {item: None for item in first if item in second}

sets = struct(
    contains = _contains,
    difference = _subtract_sets,
    intersection = _intersect_sets,
    length = len,
    make = _make_set,
    to_list = _to_list,
    union = _merge_dicts,
)

def _remove_duplicates(items):
    return list(_make_set(items))

collections = struct(uniq = _remove_duplicates)
