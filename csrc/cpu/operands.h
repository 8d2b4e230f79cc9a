// The operands that the arguments of every CPU kernel are made of.
#pragma once

#include <cstdint>
#include <tuple>

// Lets the bindings fill a struct from a tuple, and a program find its pointers and counts.
#define FASTTX_FIELDS(...) \
  auto fields() { return std::tie(__VA_ARGS__); }

namespace fasttx {

enum class Dtype { kFloat32, kFloat16, kBfloat16 };
enum class NormKind { kNone, kLayer, kRms };
enum class Activation { kIdentity, kGelu, kGeluTanh, kSilu, kRelu };

// The length of a tensor's first dimension, which each replay of a program sets anew. It may be 0.
struct Count {
  int64_t value;
  operator int64_t() const { return value; }
};

// Strides are in elements. A vector is a matrix of one row, and an absent operand has no data.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t row_stride, column_stride;
  FASTTX_FIELDS(data, dtype, row_stride, column_stride)
  explicit operator bool() const { return data != nullptr; }
};

// Row i of an operand is row index[i] of `matrix`, or row i if there is no index. Indices are checked against `size`.
struct Rows {
  Matrix matrix;      // [size, width], with adjacent columns
  const void* index;  // int32 or int64 [rows], or null
  int64_t index_bytes;
  Count size;
  FASTTX_FIELDS(matrix, index, index_bytes, size)
};

struct Integers {
  const void* data;
  int64_t bytes;  // 4 or 8, and 0 if the vector is absent
  Count size;
  FASTTX_FIELDS(data, bytes, size)
  explicit operator bool() const { return bytes != 0; }
};

// As fasttx_kernels/dropout.py defines it.
struct Dropout {
  const uint32_t* seed;  // two words, or null
  int32_t threshold;
  float scale;
  FASTTX_FIELDS(seed, threshold, scale)
};

}  // namespace fasttx
