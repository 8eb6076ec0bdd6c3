// mm, addmm and bmm in float32 with very few rows or columns.
// Needs: float_matmul.h in_place.h

namespace ce {

// Stores a block of finished sums, `stride` apart.
struct FinishFloats {
  const Matrices& of;
  const Epilogue& epilogue;

  __attribute__((noinline)) void operator()(long batch, Range rows, Range columns, float* sums, long stride,
                                            float* spare) const {
    float* const output = (float*)of.output.floats(batch).from(rows.begin, columns.begin).data;
    for (long column = 0; column < columns.size(); column += lanes) {
      const ColumnEpilogue finish(epilogue, columns.begin + column, columns.size() - column);
      for (long row = 0; row < rows.size(); ++row)
        finish.store(output + row * of.output.row_stride + column, load(sums + row * stride + column));
    }
    epilogue.activate(output, rows.size(), of.output.row_stride, columns.size());
  }
};

}  // namespace ce

extern "C" int ce_thin_matmul(const ce::MatmulArguments* arguments) {
  using namespace ce;
  return run_matmul(*arguments, [](const MatmulArguments& of, const Epilogue& epilogue) {
    const bool by_dots = of.depth == 1 || of.right.row_stride == 1;
    return multiply_in_place(of, thin_product_for<float32>(by_dots), by_dots, FinishFloats{of, epilogue});
  });
}
