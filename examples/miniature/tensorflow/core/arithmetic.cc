#include "tensorflow/core/kernels.h"

int add(int a, int b) { return a + b; }
