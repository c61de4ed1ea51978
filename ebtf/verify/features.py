"""Check that TensorFlow has each optional feature that its easyconfig requests."""

from collections.abc import Mapping

from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo

# The name of each feature, and what requests it. The keys are the names of the checks: //verify/audit:KEY.
FEATURES = {
    "cuda": ("CUDA", "the CUDA dependency"),
    "cudnn": ("cuDNN", "the cuDNN dependency"),
    "mkl": ("oneDNN (MKL-DNN)", "with_mkl_dnn or the mkl-dnn dependency"),
    "nccl": ("NCCL", "the NCCL dependency"),
    "tensorrt": ("TensorRT", "the TensorRT dependency"),
    "xla": ("XLA", "with_xla = True"),
}


def audit_features(build: BuildInfo, detected_features: Mapping[str, bool]) -> list[TestResult]:
    """Return a result for each feature that `build` requests. `detected_features` tells which ones are built in."""
    requested_features = {*build.features, *(["cuda"] if build.cuda else [])}
    records = []
    for feature, (name, origin) in FEATURES.items():
        if feature not in requested_features:
            continue
        if feature not in detected_features:
            status, message = Status.SKIPPED, f"TensorFlow {build.version} does not show whether it has {name}"
        elif detected_features[feature]:
            status, message = Status.PASSED, f"{name} is built in"
        else:
            status, message = Status.FAILED, f"TensorFlow was built without {name}, which {origin} requests"
        records.append(TestResult(f"//verify/audit:{feature}", status, message=message))
    return records
