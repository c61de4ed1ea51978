"""A small job for Darshan to instrument. It imports TensorFlow only if a read method needs it."""

import os
import sys
from typing import Callable, Dict, List

from ebtf.worker.errors import CheckFailedError

RECORD_SIZE = 1000  # bytes
BATCH_SIZE = 10_000  # records, more than any test file has


def _read_with_python(path: str) -> int:
    with open(path, "rb") as stream:
        return len(stream.read())


def _read_with_op(path: str) -> int:
    from ebtf.worker.compat import create_session, tf

    with tf.Graph().as_default(), create_session() as session:
        return len(session.run(tf.read_file(path)))


def _read_with_dataset(path: str) -> int:
    from ebtf.worker.compat import create_session, get_first_element, tf

    with tf.Graph().as_default(), create_session() as session:
        dataset = tf.data.FixedLengthRecordDataset(path, RECORD_SIZE).batch(BATCH_SIZE)
        records = session.run(get_first_element(dataset))
        return sum(map(len, records))


# Each function reads a whole file and returns the number of bytes.
READ_METHODS: Dict[str, Callable[[str], int]] = {
    "python": _read_with_python,
    "read_file": _read_with_op,
    "dataset": _read_with_dataset,
}


def _find_import_roots() -> List[str]:
    """Return the entries of sys.path from which modules were imported. The others may contain the user's data."""
    module_files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    roots = {os.path.join(os.path.abspath(entry), "") for entry in sys.path if entry}
    used_roots = set()
    for module_file in module_files:
        containing_roots = [root for root in roots if str(module_file).startswith(root)]
        if containing_roots:
            used_roots.add(max(containing_roots, key=len))
    nested_roots = {root for root in used_roots if root.startswith(tuple(used_roots - {root}))}
    return sorted(used_roots - nested_roots)


def read_files(paths: Dict[str, str]) -> List[str]:
    """Read each file in `paths` with the method that is its key. Return the directories that imports came from."""
    os.environ.pop("LD_PRELOAD", None)  # importing h5py starts a child process, which would overwrite Darshan's log
    for method, path in paths.items():
        byte_count = READ_METHODS[method](path)
        file_size = os.path.getsize(path)
        if byte_count != file_size:
            raise CheckFailedError(f"the method {method} read {byte_count} of the {file_size} bytes in {path}")
    return _find_import_roots()
