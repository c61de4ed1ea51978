/* When preloaded, this library injects a fault into one libm function of an unmodified TensorFlow.
   The environment variable WRONG_LIBM selects the fault: crash, hang, lgamma, nan, atan or sin. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_fault_enabled(const char *fault) {
    const char *selected_fault = getenv("WRONG_LIBM");
    return selected_fault && !strcmp(selected_fault, fault);
}

float lgammaf_r(float x, int *sign) {
    float (*original)(float, int *) = dlsym(RTLD_NEXT, "lgammaf_r");
    float result = original(x, sign);
    if (is_fault_enabled("crash")) raise(SIGSEGV);
    while (is_fault_enabled("hang")) pause();
    if (is_fault_enabled("nan")) return NAN;
    return is_fault_enabled("lgamma") ? result * 1.001f : result;
}

float atanf(float x) {
    float (*original)(float) = dlsym(RTLD_NEXT, "atanf");
    return original(x) * (is_fault_enabled("atan") ? 1.001f : 1);
}

double sin(double x) {
    double (*original)(double) = dlsym(RTLD_NEXT, "sin");
    return original(x) * (is_fault_enabled("sin") ? 1.001 : 1);
}
