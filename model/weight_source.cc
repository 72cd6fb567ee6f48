#include "model/weight_source.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "model/config.h"

namespace turnout {
namespace {

using NameSet = absl::flat_hash_set<std::string>;

NameSet StoredNames(const std::vector<const TensorRef*>& refs) {
  NameSet names;
  for (const TensorRef* ref : refs) {
    for (std::string& name : ref->StoredNames()) names.insert(std::move(name));
  }
  return names;
}

TensorView SyntheticView(const TensorRef& ref) {
  TensorView view = ref.view;
  view.dtype = Dtype::kSynthetic;
  view.row_stride = view.cols;
  view.col_stride = 1;
  view.seed = ref.offset;
  for (const char c : ref.name) view.seed = HashPair(view.seed, c);
  return view;
}

absl::Status WrongType(const std::string& name, const StoredTensor& tensor, std::string_view expected) {
  return absl::UnimplementedError(
      absl::StrCat("tensor ", name, " is ", tensor.dtype, " but must be ", expected));
}

}  // namespace

absl::StatusOr<WeightSource> WeightSource::Open(const std::filesystem::path& folder, const ModelSpec& spec,
                                                bool synthetic) {
  WeightSource source;
  if (!synthetic) {
    ASSIGN_OR_RETURN(source.checkpoint_, Checkpoint::Open(folder));
  }
  ASSIGN_OR_RETURN(source.map_, MapTensors(spec, [&](const std::string& name) {
                     return !synthetic && source.checkpoint_->Has(name);
                   }));
  RETURN_IF_ERROR(synthetic ? absl::OkStatus() : source.CheckNames(source.Held(spec, {})));
  return source;
}

std::vector<const TensorRef*> WeightSource::Held(const ModelSpec& spec, const ModelOptions& options) const {
  std::vector<const TensorRef*> refs;
  if (options.attention_side) refs = map_.AttentionSide();
  for (int layer = 0; layer < spec.layers.size(); ++layer) {
    for (const int expert : HeldExperts(spec, options, layer)) {
      std::ranges::copy(map_.Expert(layer, expert), std::back_inserter(refs));
    }
  }
  std::erase_if(refs, [](const TensorRef* ref) { return ref->name.empty(); });
  return refs;
}

absl::Status WeightSource::CheckNames(const std::vector<const TensorRef*>& refs) const {
  for (const TensorRef* ref : refs) {
    for (const std::string& name : ref->StoredNames()) {
      if (checkpoint_->Has(name)) continue;
      return absl::NotFoundError(
          absl::StrCat("the checkpoint lacks tensor ", name, ", which config.json calls for"));
    }
  }
  const NameSet known = StoredNames(refs);
  for (const std::string& name : checkpoint_->Names()) {
    // Old checkpoints store RoPE's frequencies, which follow from config.json.
    if (known.contains(name) || name.ends_with(".rotary_emb.inv_freq")) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("the checkpoint has tensor ", name, ", which the model of config.json does not use"));
  }
  return absl::OkStatus();
}

absl::StatusOr<const StoredTensor*> WeightSource::Find(const std::string& name,
                                                       const std::vector<int64_t>& shape) {
  ASSIGN_OR_RETURN(const StoredTensor* tensor, checkpoint_->Find(name));
  if (tensor->shape == shape) return tensor;
  return absl::InvalidArgumentError(
      absl::StrCat("tensor ", name, " has the shape [", absl::StrJoin(tensor->shape, ", "),
                   "], but config.json calls for [", absl::StrJoin(shape, ", "), "]"));
}

absl::StatusOr<TensorView> WeightSource::View(const TensorRef& ref) {
  if (checkpoint_ == nullptr) return SyntheticView(ref);
  TensorView view = ref.view;
  if (ref.mxfp4) {
    const std::vector<std::string> names = ref.StoredNames();
    std::vector<int64_t> shape = ref.shape;
    shape.back() /= kMxfp4Group;
    ASSIGN_OR_RETURN(const StoredTensor* scales, Find(names[1], shape));
    shape.push_back(kMxfp4Group / 2);
    ASSIGN_OR_RETURN(const StoredTensor* blocks, Find(names[0], shape));
    if (blocks->dtype != "U8") return WrongType(names[0], *blocks, "U8");
    if (scales->dtype != "U8") return WrongType(names[1], *scales, "U8");
    view.dtype = Dtype::kMxfp4;
    view.data = &blocks->bytes[ref.offset / 2];
    view.exponents = &scales->bytes[ref.offset / kMxfp4Group];
    return view;
  }
  ASSIGN_OR_RETURN(const StoredTensor* tensor, Find(ref.name, ref.shape));
  if (tensor->dtype == "BF16") {
    view.dtype = Dtype::kBf16;
  } else if (tensor->dtype == "F16") {
    view.dtype = Dtype::kF16;
  } else if (tensor->dtype != "F32") {
    return WrongType(ref.name, *tensor, "BF16, F16 or F32");
  }
  view.data = &tensor->bytes[ref.offset * (view.dtype == Dtype::kF32 ? 4 : 2)];
  return view;
}

absl::Status WeightSource::AppendValues(const TensorRef& ref, std::vector<float>& values) {
  ASSIGN_OR_RETURN(const TensorView view, View(ref));
  for (int i = 0; i < view.cols; ++i) {
    values.push_back(checkpoint_ == nullptr ? ref.synthetic_mean + view.At(0, i) : view.At(0, i));
    if (!std::isfinite(values.back())) {
      return absl::DataLossError(absl::StrCat("tensor ", ref.name, " holds a value that is not finite"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> WeightSource::StoredAlike(const TensorRef& a, const TensorRef& b) {
  ASSIGN_OR_RETURN(const StoredTensor* first, checkpoint_->Find(a.name));
  ASSIGN_OR_RETURN(const StoredTensor* second, checkpoint_->Find(b.name));
  return first->dtype == second->dtype && std::ranges::equal(first->bytes, second->bytes);
}

void WeightSource::ReleasePages() {
  if (checkpoint_ != nullptr) checkpoint_->ReleasePages();
}

absl::StatusOr<std::function<bool(std::string_view)>> WantedTensors(const std::filesystem::path& folder,
                                                                    const ModelOptions& options) {
  std::error_code error;
  if (!std::filesystem::exists(folder / kSafetensorsIndex, error))
    return [](std::string_view) { return true; };
  ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(folder));
  RETURN_IF_ERROR(CheckOptions(spec, options));
  ASSIGN_OR_RETURN(const WeightSource source, WeightSource::Open(folder, spec, /*synthetic=*/false));
  return [names = StoredNames(source.Held(spec, options))](std::string_view name) {
    return names.contains(name);
  };
}

}  // namespace turnout
