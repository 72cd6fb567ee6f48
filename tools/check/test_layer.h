// A CheckCase's model on a back end, and steps through it.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "tools/check/check.h"

namespace turnout {

class TestLayer {
 public:
  // Every back end gets the same weights. The cache starts full of NaN, if the format can hold it.
  static absl::StatusOr<std::unique_ptr<TestLayer>> Create(Backend& backend, const CheckCase& tested);

  // Adds positions [first, end) of one of the case's sequences. Its pages are scattered, and those that have
  // left the window are withheld.
  void AddSlice(Batch& batch, int sequence, int first, int end) const;
  int32_t Token(int sequence, int position) const;

  // With `routed`, the experts run as on another worker, and what was sent to them is kept there.
  absl::StatusOr<std::vector<SampleResult>> Step(const Batch& batch, RoutedRows* routed = nullptr);
  absl::StatusOr<std::vector<float>> ReadLogits() { return backend_.ReadLogits(*workspace_); }
  absl::StatusOr<std::vector<std::byte>> RunExperts(const RoutedRows& routed);

  // To and from the back end's row dtype.
  std::vector<std::byte> Encode(const std::vector<float>& values) const;
  std::vector<float> Decode(const std::vector<std::byte>& bytes) const;

 private:
  TestLayer(Backend& backend, const CheckCase& tested) : backend_(backend), case_(tested) {}

  absl::Status Load();
  absl::Status PoisonCache();
  // These return null after a failure, which `status_` keeps.
  template <typename T>
  T* Keep(absl::StatusOr<std::unique_ptr<T>> resource);
  const Matrix* RandomMatrix(WeightFormat format, int count, const std::vector<int>& part_rows, int cols,
                             float gain, bool gated = false);
  const Vector* RandomVector(int size, float mean, float deviation);
  const Vector* Bias(int size) { return case_.biases ? RandomVector(size, 0, 0.5F) : nullptr; }
  Norm RandomNorm(int size) { return {RandomVector(size, 1, 0.2F), 1e-5F}; }
  const Vector* RopeTable(int positions);

  Backend& backend_;
  const CheckCase case_;
  absl::Status status_;
  uint64_t seed_ = 0;
  std::vector<std::unique_ptr<Resource>> resources_;
  std::vector<std::vector<int32_t>> pages_;  // [sequence]
  Workspace* workspace_ = nullptr;
  Workspace* expert_workspace_ = nullptr;
  EmbedOp embed_;
  AttentionOp attention_;
  OutputOp output_;
  RouteOp route_;
  ExpertsOp experts_;
  CombineOp combine_;
  SampleOp sample_;
};

}  // namespace turnout
