"""Import packages in a given order, and use TensorFlow if it is one of them."""

import importlib
import os
import sys
from typing import Any, List

from ebtf.worker.errors import CheckFailedError
from ebtf.worker.protocol import send_event
from ebtf.worker.usage.cases import Result


def import_modules(names: List[str]) -> Result:
    """Import each of `names` in order, with an event before each. Return TensorFlow's location, if it is included."""
    for name in names:
        send_event(name)
        importlib.import_module(name)
    send_event("")
    if "tensorflow" not in names:
        return {}
    tensorflow: Any = sys.modules["tensorflow"]
    tf = getattr(getattr(tensorflow, "compat", None), "v1", tensorflow)
    with tf.Graph().as_default(), tf.Session() as session:
        total = session.run(tf.reduce_sum(tf.range(10)))
    if total != 45:
        raise CheckFailedError(f"the sum of range(10) is {total}, expected 45")
    return {"details": {"location": os.path.dirname(os.path.dirname(os.path.realpath(tensorflow.__file__)))}}
