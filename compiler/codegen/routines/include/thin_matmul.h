// mm, addmm and bmm in float32 with very few rows or columns.
// Needs: float_matmul.h in_place.h

extern "C" int ce_thin_matmul(const ce::MatmulArguments* arguments) {
  using namespace ce;
  return run_matmul(*arguments, [](const MatmulArguments& of, const Epilogue& epilogue) {
    const bool by_dots = of.depth == 1 || of.right.row_stride == 1;
    return multiply_in_place(of, thin_product_for<float32>(by_dots), by_dots, FinishFloats{of, epilogue});
  });
}
