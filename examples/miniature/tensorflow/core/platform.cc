#include <dlfcn.h>
#include <snappy.h>
#include <time.h>

#include "tensorflow/core/kernels.h"

int snappy_header() { return SNAPPY_EDITION; }
int snappy_library() { return snappy_edition(); }

int has_clock() {
  timespec now;
  Dl_info library;
  return clock_gettime(CLOCK_MONOTONIC, &now) == 0 && dladdr(reinterpret_cast<void*>(has_clock), &library);
}
