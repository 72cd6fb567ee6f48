// Brings weights to the GPU: through pinned memory, then quantised and repacked there.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cuda/packed_matrix.h"
#include "kernels/cuda/runtime.h"
#include "kernels/operations.h"

namespace turnout::cuda {

struct DeviceMatrix : Matrix {
  Handle memory = NoHandle();
  PackedMatrix packed;
};

struct DeviceVector : Vector {
  Handle memory = NoHandle();
};

inline const PackedMatrix& Packed(const Matrix* matrix) {
  return static_cast<const DeviceMatrix*>(matrix)->packed;
}

// Null stays null.
inline const float* Values(const Vector* vector) {
  return vector == nullptr
             ? nullptr
             : static_cast<const float*>(static_cast<const DeviceVector*>(vector)->memory.get());
}

class WeightLoader {
 public:
  static absl::StatusOr<std::unique_ptr<WeightLoader>> Create(Stream& stream);

  absl::StatusOr<std::unique_ptr<DeviceMatrix>> LoadMatrix(const MatrixSource& source);
  absl::StatusOr<std::unique_ptr<DeviceVector>> LoadVector(std::span<const float> values);

 private:
  // The host fills one while the others travel.
  struct Ferry {
    Handle memory = NoHandle();
    Handle arrived = NoHandle();
  };

  explicit WeightLoader(Stream& stream) : stream_(stream) {}
  absl::Status Upload(char* device, const char* host, size_t bytes);

  Stream& stream_;
  std::array<Ferry, 4> ferries_;
  size_t next_ferry_ = 0;
};

}  // namespace turnout::cuda
