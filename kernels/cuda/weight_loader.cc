#include "kernels/cuda/weight_loader.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace turnout::cuda {
namespace {

constexpr size_t kFerryBytes = size_t{4} << 20;

// The host bytes under a matrix's views, and where they go in the staging buffer.
class Staging {
 public:
  struct Span {
    const char* begin;
    const char* end;
    size_t offset = 0;
  };

  explicit Staging(const std::vector<TensorView>& views) {
    std::vector<Span> spans;
    for (const TensorView& view : views) {
      const int64_t values = view.Index(view.rows - 1, view.cols - 1) + 1;
      const auto add = [&](const void* start, int64_t bytes) {
        spans.push_back({static_cast<const char*>(start), static_cast<const char*>(start) + bytes});
      };
      if (view.dtype == Dtype::kMxfp4) {
        add(view.data, values / 2);
        add(view.exponents, values / kMxfp4Group);
      } else if (view.dtype != Dtype::kSynthetic) {
        add(view.data, values * (view.dtype == Dtype::kF32 ? 4 : 2));
      }
    }
    // Interleaved views overlap, and travel once.
    std::ranges::sort(spans, {}, &Span::begin);
    for (Span span : spans) {
      if (spans_.empty() || span.begin >= spans_.back().end) {
        span.offset = bytes();
        spans_.push_back(span);
      }
      spans_.back().end = std::max(spans_.back().end, span.end);
    }
  }

  const std::vector<Span>& spans() const { return spans_; }
  size_t bytes() const {
    return spans_.empty() ? 0 : RoundUp(spans_.back().offset + (spans_.back().end - spans_.back().begin), 16);
  }

  TensorView OnDevice(TensorView view, const char* buffer) const {
    view.data = Find(view.data, buffer);
    view.exponents = static_cast<const uint8_t*>(Find(view.exponents, buffer));
    return view;
  }

 private:
  const void* Find(const void* host, const char* buffer) const {
    const auto* at = static_cast<const char*>(host);
    for (const Span& span : spans_) {
      if (at >= span.begin && at < span.end) return buffer + span.offset + (at - span.begin);
    }
    return nullptr;
  }

  std::vector<Span> spans_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightLoader>> WeightLoader::Create(Stream& stream) {
  std::unique_ptr<WeightLoader> loader(new WeightLoader(stream));
  for (Ferry& ferry : loader->ferries_) {
    ASSIGN_OR_RETURN(ferry.memory, stream.AllocatePinned(kFerryBytes));
    ASSIGN_OR_RETURN(ferry.arrived, stream.CreateEvent());
  }
  return loader;
}

absl::Status WeightLoader::Upload(char* device, const char* host, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kFerryBytes) {
    const Ferry& ferry = ferries_[next_ferry_++ % ferries_.size()];
    const size_t load = std::min(kFerryBytes, bytes - done);
    RETURN_IF_ERROR(stream_.Wait(ferry.arrived));
    std::memcpy(ferry.memory.get(), host + done, load);
    stream_.Copy(device + done, ferry.memory.get(), load);
    stream_.Record(ferry.arrived);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<DeviceMatrix>> WeightLoader::LoadMatrix(const MatrixSource& source) {
  if (source.cols() % 8 != 0 || source.parts[0].size() > kMaxMatrixParts) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the CUDA back end needs matrices of at most %d parts whose width is a multiple of "
                        "8, not %d parts of width %d",
                        kMaxMatrixParts, source.parts[0].size(), source.cols()));
  }
  auto matrix = std::make_unique<DeviceMatrix>();
  PackedMatrix& packed = matrix->packed;
  packed = {.format = source.format, .count = source.count(), .rows = source.rows(), .cols = source.cols()};
  ASSIGN_OR_RETURN(matrix->memory, stream_.Allocate(packed.bytes()));
  packed.data = static_cast<char*>(matrix->memory.get());

  const std::vector<Staging> stagings(source.parts.begin(), source.parts.end());
  const size_t staging_bytes = std::ranges::max(stagings, {}, &Staging::bytes).bytes();
  ASSIGN_OR_RETURN(const Handle scratch, stream_.Allocate(staging_bytes + sizeof(int)));
  char* buffer = static_cast<char*>(scratch.get());
  PackParams params = {.packed = packed,
                       .gated = source.gated,
                       .out_of_range = reinterpret_cast<int*>(buffer + staging_bytes)};
  stream_.Zero(params.out_of_range, sizeof(int));
  for (params.matrix = 0; params.matrix < packed.count; ++params.matrix) {
    const Staging& staging = stagings[params.matrix];
    for (const Staging::Span& span : staging.spans()) {
      RETURN_IF_ERROR(Upload(buffer + span.offset, span.begin, span.end - span.begin));
    }
    std::ranges::transform(source.parts[params.matrix], params.parts,
                           [&](const TensorView& view) { return staging.OnDevice(view, buffer); });
    LaunchPack(stream_, params);
  }
  int out_of_range = 0;
  stream_.Copy(&out_of_range, params.out_of_range, sizeof(int));
  RETURN_IF_ERROR(stream_.Synchronize());
  if (out_of_range != 0)
    return absl::InvalidArgumentError("an MXFP4 scale is above 2^17, the CUDA back end's limit");
  return matrix;
}

absl::StatusOr<std::unique_ptr<DeviceVector>> WeightLoader::LoadVector(std::span<const float> values) {
  auto vector = std::make_unique<DeviceVector>();
  ASSIGN_OR_RETURN(vector->memory, stream_.Allocate(values.size_bytes()));
  RETURN_IF_ERROR(Upload(static_cast<char*>(vector->memory.get()),
                         reinterpret_cast<const char*>(values.data()), values.size_bytes()));
  RETURN_IF_ERROR(stream_.Synchronize());
  return vector;
}

}  // namespace turnout::cuda
