// A custom op that doubles its input. It includes the headers that add-ons such as Horovod use.

// TensorFlow's older headers rely on these being included indirectly, which newer compilers no longer do.
#include <cstdint>
#include <limits>

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/register_types.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/util/work_sharder.h"

namespace tensorflow {

class EbtfDoubleOp : public OpKernel {
 public:
  explicit EbtfDoubleOp(OpKernelConstruction* context) : OpKernel(context) {}

  void Compute(OpKernelContext* context) override {
    const Tensor& input = context->input(0);
    Tensor* output = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, input.shape(), &output));
    const auto input_values = input.flat<float>();
    auto output_values = output->flat<float>();
    for (int index = 0; index < input_values.size(); ++index) {
      output_values(index) = 2 * input_values(index);
    }
  }
};

REGISTER_OP("EbtfDouble").Input("x: float").Output("y: float").SetShapeFn(shape_inference::UnchangedShape);
REGISTER_KERNEL_BUILDER(Name("EbtfDouble").Device(DEVICE_CPU), EbtfDoubleOp);

}  // namespace tensorflow
