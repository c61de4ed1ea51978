"""The real worker, with fake checks in place of TensorFlow's. FAKE_CHECKS lists their behaviours, in order."""

import atexit
import os
import signal
import sys
import time

from ebtf.worker import errors, protocol
from ebtf.worker.verify import runner

FAULTY_GPU = "3"


def raise_exception():
    print("diagnostic output")
    raise ValueError("invalid value")


def raise_check_failure():
    raise errors.CheckFailedError("incorrect sum")


def raise_skip():
    raise errors.CheckSkipped("not applicable")


def register_abort():
    atexit.register(os.abort)


def fail_on_faulty_gpu():
    status = "failed" if os.environ["CUDA_VISIBLE_DEVICES"] == FAULTY_GPU else "passed"
    return {"cases": [{"name": "Op.float32", "status": status, "message": "incorrect result"}]}


BEHAVIOURS = {
    "pass": lambda: None,
    "raise": raise_exception,
    "fail": raise_check_failure,
    "skip": raise_skip,
    "crash": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "exit": lambda: os._exit(0),
    "hang": lambda: time.sleep(600),
    "abort_at_exit": register_abort,
    "fail_on_faulty_gpu": fail_on_faulty_gpu,
}


def import_fake_tensorflow():
    return {"details": {"location": os.environ.get("FAKE_LOCATION", "")}}


def collect_fake_checks():
    names = os.environ["FAKE_CHECKS"].split()
    return {f"fake:{index}-{name}": BEHAVIOURS[name] for index, name in enumerate(names)}


runner.import_tensorflow = import_fake_tensorflow
runner.collect_checks = collect_fake_checks
protocol.serve_requests(task=sys.argv[-1])
