"""The table of op checks: which ops run, in which types, on which inputs."""

from typing import List

import numpy as np

from ebtf.worker.verify.samplers import (
    IMAGE_SHAPE,
    get_filter_gradient_inputs,
    get_forward_inputs,
    get_input_gradient_inputs,
    make_axis_sampler,
    make_broadcast_sampler,
    make_conv2d_sampler,
    make_conv3d_sampler,
    make_depthwise_sampler,
    make_elementwise_sampler,
    make_matrix_sampler,
    make_max_pool_gradient_sampler,
    make_reduction_sampler,
    make_shape_sampler,
    sample_batch_products,
    sample_complex_to_real,
    sample_contractions,
    sample_non_finite_values,
    sample_products,
    sample_real_spectra,
    sample_resized_images,
    sample_rotated_images,
    sample_selections,
    sample_sparse_products,
    sample_sparse_tensor_products,
    sample_ties,
    sample_typed_batch_product,
)

VOLUME_SHAPE = (2, 4, 6, 4, 19)
POOLED_VOLUME_SHAPE = (2, 2, 3, 2, 19)
POOL_3D = {"ksize": [1, 2, 2, 2, 1], "strides": [1, 2, 2, 2, 1], "padding": b"VALID"}
POOLED_IMAGE_SHAPE = (2, 4, 3, 19)
POOL_2D = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": b"VALID"}
SEGMENT_IDS = np.arange(37, dtype=np.int32) // 8

# Ranges of input values.
SIGNED = (-2, 2)
BELOW_ONE = (-0.9, 0.9)
POSITIVE = (0.5, 3)
NEAR_ONE = (0.97, 1.03)

FLOAT32_ONLY = ["float32"]
REAL_TYPES = [*FLOAT32_ONLY, "float64"]
FLOAT_TYPES = [*REAL_TYPES, "float16"]
INTEGER_TYPES = ["int32", "int64"]
COMPLEX_TYPES = ["complex64", "complex128"]
ALL_TYPES = [*FLOAT_TYPES, "bfloat16", *INTEGER_TYPES, *COMPLEX_TYPES]

# Each row has op types, the data types to run them in, and a sampler.
# Each op type is part of a check label, //verify/ops:OP_TYPE.
OP_TABLE: List[tuple] = [
    ("Abs Sign Relu", FLOAT_TYPES + INTEGER_TYPES, make_elementwise_sampler(SIGNED)),
    ("Neg Square", ALL_TYPES, make_elementwise_sampler(SIGNED)),
    ("Ceil Floor Rint Round Relu6", FLOAT_TYPES, make_elementwise_sampler((-9, 9))),
    ("Cos Exp Sigmoid Sin Tanh", FLOAT_TYPES + COMPLEX_TYPES, make_elementwise_sampler((-1.2, 1.2))),
    (
        "Asinh Atan Cosh Elu Erf Erfc Expm1 LeakyRelu Selu Sinh Softplus Softsign",
        FLOAT_TYPES,
        make_elementwise_sampler(SIGNED),
    ),
    ("Acos Asin Atanh Log1p Tan", FLOAT_TYPES, make_elementwise_sampler(BELOW_ONE)),
    ("Log Reciprocal Rsqrt Sqrt", FLOAT_TYPES + COMPLEX_TYPES, make_elementwise_sampler(POSITIVE)),
    ("Acosh Digamma Lgamma", REAL_TYPES, make_elementwise_sampler((2.5, 6))),
    ("Betainc", REAL_TYPES, make_elementwise_sampler(POSITIVE, POSITIVE, (0.1, 0.9))),
    ("Conj", COMPLEX_TYPES, make_elementwise_sampler(SIGNED)),
    ("Angle ComplexAbs", COMPLEX_TYPES, sample_complex_to_real),
    ("Add AddV2 Mul Sub", ALL_TYPES, make_broadcast_sampler(POSITIVE, SIGNED)),
    ("Maximum Minimum SquaredDifference", FLOAT_TYPES + INTEGER_TYPES, make_broadcast_sampler(SIGNED, SIGNED)),
    ("RealDiv", FLOAT_TYPES + COMPLEX_TYPES, make_broadcast_sampler(SIGNED, POSITIVE)),
    ("Atan2 DivNoNan MulNoNan Xdivy Xlog1py Xlogy", REAL_TYPES, make_broadcast_sampler(SIGNED, POSITIVE)),
    ("Pow", FLOAT_TYPES, make_broadcast_sampler(POSITIVE, SIGNED)),
    ("FloorDiv FloorMod", INTEGER_TYPES, make_broadcast_sampler((-90, 90), POSITIVE)),
    ("BitwiseAnd BitwiseOr BitwiseXor", INTEGER_TYPES, make_broadcast_sampler(SIGNED, SIGNED)),
    ("Equal Greater GreaterEqual Less LessEqual NotEqual", FLOAT_TYPES + INTEGER_TYPES, sample_ties),
    ("AddN", REAL_TYPES + INTEGER_TYPES + COMPLEX_TYPES, make_elementwise_sampler(SIGNED, SIGNED, SIGNED)),
    ("EluGrad ReluGrad SigmoidGrad SoftplusGrad TanhGrad", FLOAT_TYPES, make_elementwise_sampler(BELOW_ONE, BELOW_ONE)),
    ("LeakyReluGrad Relu6Grad SeluGrad SoftsignGrad", REAL_TYPES, make_elementwise_sampler(SIGNED, (-1.5, 9))),
    ("IsFinite IsInf IsNan", FLOAT_TYPES, sample_non_finite_values),
    ("Select SelectV2", REAL_TYPES + INTEGER_TYPES, sample_selections),
    ("ClipByValue", REAL_TYPES, make_elementwise_sampler(SIGNED, (-1, 0), (0, 1))),
    ("ReciprocalGrad RsqrtGrad SqrtGrad", FLOAT_TYPES, make_elementwise_sampler(POSITIVE, SIGNED)),
    ("Sum", REAL_TYPES + INTEGER_TYPES + COMPLEX_TYPES, make_reduction_sampler(POSITIVE)),
    ("Mean EuclideanNorm", REAL_TYPES, make_reduction_sampler(POSITIVE)),
    ("Max Min", FLOAT_TYPES + INTEGER_TYPES, make_reduction_sampler(SIGNED)),
    ("Prod", REAL_TYPES, make_reduction_sampler(NEAR_ONE)),
    ("ArgMax ArgMin", REAL_TYPES, make_axis_sampler(SIGNED)),
    ("Cumsum", REAL_TYPES + INTEGER_TYPES, make_axis_sampler(POSITIVE)),
    ("Cumprod", REAL_TYPES, make_axis_sampler(NEAR_ONE)),
    ("L2Loss", REAL_TYPES, make_elementwise_sampler(SIGNED)),
    ("SegmentSum", REAL_TYPES + INTEGER_TYPES, lambda generate: [[generate((37, 67)), SEGMENT_IDS]]),
    ("UnsortedSegmentSum", REAL_TYPES + INTEGER_TYPES, lambda generate: [[generate((37, 67)), SEGMENT_IDS[::-1], 5]]),
    ("ScatterNd", REAL_TYPES, lambda generate: [[SEGMENT_IDS[:, None], generate((37, 67)), [5, 67]]]),
    ("SegmentMean", REAL_TYPES, lambda generate: [[generate((37, 67)), SEGMENT_IDS]]),
    ("UnsortedSegmentMax", REAL_TYPES, lambda generate: [[generate((37, 67)), SEGMENT_IDS[::-1], 5]]),
    (
        "SparseSegmentMean SparseSegmentSum",
        REAL_TYPES,
        lambda generate: [[generate((5, 67)), np.arange(37, dtype=np.int32) % 5, SEGMENT_IDS]],
    ),
    ("TopKV2", REAL_TYPES + INTEGER_TYPES, lambda generate: [[generate((5, 67)), 7]]),
    ("Transpose", ALL_TYPES, lambda generate: [[generate((67, 35)), [1, 0]], [generate((5, 19, 35)), [2, 0, 1]]]),
    ("Tile", REAL_TYPES + INTEGER_TYPES, lambda generate: [[generate((3, 19)), [5, 3]]]),
    ("MatMul", REAL_TYPES + INTEGER_TYPES + COMPLEX_TYPES, sample_products),
    ("BatchMatMul BatchMatMulV2", REAL_TYPES + COMPLEX_TYPES, sample_batch_products),
    ("BatchMatMulV3", REAL_TYPES, sample_typed_batch_product),
    ("SparseMatMul", FLOAT32_ONLY, sample_sparse_products),
    ("SparseTensorDenseMatMul", REAL_TYPES, sample_sparse_tensor_products),
    ("Einsum", REAL_TYPES, sample_contractions),
    (
        "LogMatrixDeterminant MatrixDeterminant MatrixInverse Lu",
        REAL_TYPES + COMPLEX_TYPES,
        make_matrix_sampler(permuted=True),
    ),
    ("MatrixSolve MatrixTriangularSolve", REAL_TYPES + COMPLEX_TYPES, make_matrix_sampler(with_rhs=True)),
    ("Cholesky SelfAdjointEigV2", REAL_TYPES + COMPLEX_TYPES, make_matrix_sampler(hermitian=True)),
    ("Qr Svd", REAL_TYPES + COMPLEX_TYPES, make_matrix_sampler()),
    ("FFT IFFT FFT2D IFFT2D", COMPLEX_TYPES, make_shape_sampler((4, 64), (5, 35))),
    ("RFFT", FLOAT32_ONLY, lambda generate: [[generate((3, length)), [length]] for length in (64, 35)]),
    ("IRFFT", ["complex64"], sample_real_spectra),
    ("Softmax LogSoftmax BiasAddGrad", REAL_TYPES, make_shape_sampler((5, 3), (19, 67))),
    (
        "BiasAdd",
        FLOAT_TYPES,
        lambda generate: [[generate(IMAGE_SHAPE), generate(19)], [generate((5, 67)), generate(67)]],
    ),
    ("SoftmaxCrossEntropyWithLogits", REAL_TYPES, lambda generate: [[generate((37, 67)), generate((37, 67), 0, 0.03)]]),
    ("SparseSoftmaxCrossEntropyWithLogits", REAL_TYPES, lambda generate: [[generate((37, 67)), SEGMENT_IDS]]),
    ("Conv2D", REAL_TYPES, make_conv2d_sampler(get_forward_inputs)),
    ("Conv2DBackpropFilter", REAL_TYPES, make_conv2d_sampler(get_filter_gradient_inputs)),
    ("Conv2DBackpropInput", REAL_TYPES, make_conv2d_sampler(get_input_gradient_inputs)),
    ("Conv3D", REAL_TYPES, make_conv3d_sampler(get_forward_inputs)),
    ("Conv3DBackpropFilterV2", REAL_TYPES, make_conv3d_sampler(get_filter_gradient_inputs)),
    ("Conv3DBackpropInputV2", REAL_TYPES, make_conv3d_sampler(get_input_gradient_inputs)),
    ("DepthwiseConv2dNative", REAL_TYPES, make_depthwise_sampler(get_forward_inputs)),
    ("DepthwiseConv2dNativeBackpropFilter", REAL_TYPES, make_depthwise_sampler(get_filter_gradient_inputs)),
    ("DepthwiseConv2dNativeBackpropInput", REAL_TYPES, make_depthwise_sampler(get_input_gradient_inputs)),
    ("AvgPool3D MaxPool3D", FLOAT32_ONLY, lambda generate: [[generate(VOLUME_SHAPE), POOL_3D]]),
    ("AvgPool3DGrad", FLOAT32_ONLY, lambda generate: [[list(VOLUME_SHAPE), generate(POOLED_VOLUME_SHAPE), POOL_3D]]),
    ("MaxPool3DGrad", FLOAT32_ONLY, make_max_pool_gradient_sampler(VOLUME_SHAPE, POOL_3D)),
    ("MaxPoolGrad", REAL_TYPES, make_max_pool_gradient_sampler(IMAGE_SHAPE, POOL_2D)),
    ("LRN", FLOAT32_ONLY, make_shape_sampler(IMAGE_SHAPE)),
    ("ResizeArea ResizeBilinear ResizeNearestNeighbor", FLOAT32_ONLY, sample_resized_images),
    ("ResizeBilinearGrad", FLOAT32_ONLY, lambda generate: [[generate((2, 13, 11, 19)), generate(IMAGE_SHAPE)]]),
    ("ResizeNearestNeighborGrad", FLOAT32_ONLY, lambda generate: [[generate((2, 13, 11, 19)), [8, 6]]]),
    ("ImageProjectiveTransformV2", FLOAT32_ONLY, sample_rotated_images),
    ("SpaceToBatchND", FLOAT32_ONLY, lambda generate: [[generate(IMAGE_SHAPE), [2, 3], [[0, 0], [0, 0]]]]),
    ("AvgPool MaxPool", REAL_TYPES, lambda generate: [[generate(IMAGE_SHAPE), POOL_2D]]),
    ("AvgPoolGrad", REAL_TYPES, lambda generate: [[list(IMAGE_SHAPE), generate(POOLED_IMAGE_SHAPE), POOL_2D]]),
    (
        "FusedBatchNorm FusedBatchNormV3",
        FLOAT32_ONLY,
        lambda generate: [[generate(IMAGE_SHAPE), generate(19), generate(19), [], []]],
    ),
]
