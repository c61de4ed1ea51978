#include "tensorflow/core/kernels.h"

int main() { return add(2, 3) == 5 && has_clock() ? 0 : 1; }
