#!/bin/bash
# Wait for a free GPU slot, and run a test on it: gpu_slot.sh COMMAND [ARG...]
# Each file in $EBTF_GPU_SLOTS is a slot and contains a device ID. The kernel releases its lock when the test exits.
while [ -d "$EBTF_GPU_SLOTS" ]; do
    for slot in "$EBTF_GPU_SLOTS"/*; do
        # NFS grants an exclusive lock only on a writable descriptor. Bazel's sandbox may mount the file read-only.
        if [ -w "$slot" ]; then exec 9<>"$slot"; else exec 9<"$slot"; fi
        flock --nonblock 9
        case $? in
            0) CUDA_VISIBLE_DEVICES=$(<"$slot") exec "$@" ;;
            1) ;;
            *) echo "Error: cannot lock the GPU slot file $slot"; exit 1 ;;
        esac
    done
    sleep 0.2
done
echo "Error: the GPU slot directory $EBTF_GPU_SLOTS does not exist"
exit 1
