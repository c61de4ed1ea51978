/* When preloaded, this library makes the float64 matrix products of an unmodified NumPy 1.19 wrong by 0.1%.
   The environment variable REAL_BLAS is the path of NumPy's OpenBLAS. */
#include <dlfcn.h>
#include <stdlib.h>

#define GEMM_PARAMETERS int order, int transpose_a, int transpose_b, int m, int n, int k, double alpha, \
    const double *a, int lda, const double *b, int ldb, double beta, double *c, int ldc

void cblas_dgemm(GEMM_PARAMETERS) {
    void (*original)(GEMM_PARAMETERS) = dlsym(dlopen(getenv("REAL_BLAS"), RTLD_LAZY), "cblas_dgemm");
    original(order, transpose_a, transpose_b, m, n, k, alpha * 1.001, a, lda, b, ldb, beta, c, ldc);
}
