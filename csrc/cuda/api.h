// What Python passes to each kernel. Pointers are raw, so the extension does not depend on torch's ABI.
#pragma once

#include <cstdint>

namespace fasttx {

enum class Dtype { kFloat32, kFloat16, kBfloat16 };
enum class NormKind { kNone, kLayer, kRms };
enum class Activation { kIdentity, kGelu, kGeluTanh, kSilu, kRelu };

// Where a launch goes. T, below, is the type that `dtype` names.
struct Target {
  Dtype dtype;
  int device;
  uintptr_t stream;
};

struct Norm {
  NormKind kind;
  const void* weight;  // T [width] or null
  const void* bias;    // T [width] or null
  float eps;
};

// y = norm(x + residual). Everything is contiguous and 16-byte aligned, and width is a multiple of 8.
struct AddNorm {
  const void* x;         // T [rows, width]
  const void* residual;  // the same, or null
  void* y;
  void* total;  // x + residual, or null
  int rows, width;
  Norm norm;
};
constexpr int kWidestNorm = 8192;

struct Cache {
  void* keys;  // T [batch, capacity, kv_heads, dim]
  void* values;
  const int* lengths;  // [batch], the current token included
  int capacity, heads, kv_heads, dim;
};

enum class Epilogue {
  kResidual,    // out, float [batch, rows], += product
  kLogits,      // out, float [batch, rows], = product
  kActivation,  // out, T [batch, rows], = activation(product)
  kGated,       // out, T [batch, rows / 2], = activation(first half) * second half
  kQkv,         // q goes to out, T [batch, heads * dim]; k and v go to the cache's last slot
};

struct Weights {
  const void* weight;  // T [rows, depth]
  const void* bias;    // T [rows] or null
  int rows;
};

// One token for each of up to kLargestBatch rows, times up to three matrices that count as one.
// Weights, biases, the norm's vectors, `inv_freq` and the cache's lengths are read while the kernel before still runs.
struct Project {
  const void* x;  // [batch, depth]: T for kResidual; else the float residual stream, which is normalised
  void* out;
  int batch, depth;  // depth is a multiple of 8
  Norm norm;
  Weights parts[3];
  Epilogue epilogue;
  Activation activation;
  Cache cache;
  const float* inv_freq;  // [dim / 2] for rotary positions, or null
  float rotary_scale;
};
constexpr int kLargestBatch = 16;

// The lengths, and all slots of the cache but the last of each row, are read while the kernel before still runs.
struct Attend {
  const void* q;  // T [batch, heads, dim]
  void* out;
  float* partials;  // [batch, heads, splits, dim + 2]
  int* tickets;     // [batch, heads], zero between launches
  int batch, splits;
  float scale;
  Cache cache;  // a head is a multiple of 8 wide, and at most 512 bytes
};

void add_norm(const Target& target, const AddNorm& args);
void project(const Target& target, const Project& args);
void attend(const Target& target, const Attend& args);

}  // namespace fasttx
