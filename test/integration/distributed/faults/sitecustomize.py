"""Modify the real TensorFlow of a distributed worker, as $INJECTED_FAULT and $LOGICAL_CPU_COUNT specify."""

import os
import signal
import sys


def patch_function(owner, name, transform_result):
    original_function = getattr(owner, name)
    setattr(owner, name, lambda *arguments: transform_result(original_function(*arguments)))


def inject_fault(fault):
    import tensorflow as tf

    def send_signal(signal_number):
        return lambda _: os.kill(os.getpid(), signal_number)

    if fault == "wrong-kernel":
        patch_function(tf, "tanh", lambda tensor: tensor * 1.001)
    elif fault == "wrong-all-reduce":
        patch_function(tf.distribute.ReplicaContext, "all_reduce", lambda tensors: [t * 1.001 for t in tensors])
    elif fault == "crash":
        patch_function(tf.distribute.ReplicaContext, "all_reduce", send_signal(signal.SIGSEGV))
    elif fault == "suspension":
        patch_function(tf.distribute.ReplicaContext, "all_reduce", send_signal(signal.SIGSTOP))


def split_cpu(device_count):
    import tensorflow as tf

    configurations = [tf.config.LogicalDeviceConfiguration()] * device_count
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], configurations)


if "distributed.run_phase" in sys.argv:
    with open("worker-pids", "a") as pid_file:
        print(os.getpid(), file=pid_file)
    if "LOGICAL_CPU_COUNT" in os.environ:
        split_cpu(int(os.environ["LOGICAL_CPU_COUNT"]))
    if "INJECTED_FAULT" in os.environ and os.environ.get("SLURMD_NODENAME") != "left":
        inject_fault(os.environ["INJECTED_FAULT"])
