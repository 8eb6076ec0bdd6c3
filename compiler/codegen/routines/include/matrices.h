// The arguments of the matmul routines: operands of any strides, and an output whose rows are contiguous.
// Needs: elements.h pack.h

namespace ce {

struct BatchOfMatrices {
  char* data;
  long batch_stride, row_stride, column_stride;
  Element element;
  CE_INLINE TypedMatrix operator[](long batch) const {
    return {data + batch * batch_stride * bytes_in(element), row_stride, column_stride, element};
  }
  CE_INLINE Matrix floats(long batch) const { return {(float*)data + batch * batch_stride, row_stride, column_stride}; }
};

struct Matrices {
  long batches, rows, depth, columns;
  BatchOfMatrices output, left, right;

  CE_INLINE bool is_empty() const { return batches == 0 || rows == 0 || columns == 0; }
  CE_INLINE void give_empty_sums_a_term() {
    if (depth == 0) depth = 1, left = right = {(char*)&zero, 0, 0, 0, output.element};
  }
};

}  // namespace ce
