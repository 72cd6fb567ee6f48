#include "model/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "model/settings.h"

namespace turnout {
namespace {

using nlohmann::json;

constexpr char kSingleFile[] = "model.safetensors";
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

// 0 for a type that no weight may have; its size goes unchecked, since nothing reads it.
int ElementBytes(std::string_view dtype) {
  return dtype == "F32" ? 4 : dtype == "F16" || dtype == "BF16" ? 2 : dtype == "U8" ? 1 : 0;
}

bool IsSizeList(const json& value) {
  return value.is_array() && std::ranges::all_of(value, [](const json& item) {
           return item.is_number_unsigned() && item.get<uint64_t>() < (uint64_t{1} << 62);
         });
}

absl::StatusOr<StoredTensor> ParseEntry(json& entry, std::span<const uint8_t> data) {
  if (!entry.is_object() || !entry["dtype"].is_string() || !IsSizeList(entry["shape"]) ||
      !IsSizeList(entry["data_offsets"]) || entry["data_offsets"].size() != 2) {
    return absl::DataLossError("lacks a valid dtype, shape or data_offsets");
  }
  const auto [begin, end] = entry["data_offsets"].get<std::pair<uint64_t, uint64_t>>();
  if (begin > end || end > data.size()) {
    return absl::DataLossError(absl::StrCat("spans bytes ", begin, " to ", end, " of only ", data.size(),
                                            "; the file may be truncated"));
  }
  StoredTensor tensor = {entry["dtype"].get<std::string>(), entry["shape"].get<std::vector<int64_t>>(),
                         data.subspan(begin, end - begin)};
  double bytes = ElementBytes(tensor.dtype);  // Exact for any real size, and cannot wrap around.
  for (const int64_t size : tensor.shape) bytes *= static_cast<double>(size);
  if (ElementBytes(tensor.dtype) != 0 && bytes != static_cast<double>(end - begin)) {
    return absl::DataLossError(absl::StrCat("has ", end - begin, " bytes, which does not fit ", tensor.dtype,
                                            " [", absl::StrJoin(tensor.shape, ", "), "]"));
  }
  return tensor;
}

}  // namespace

class Checkpoint::Shard {
 public:
  Shard() = default;
  Shard(const Shard&) = delete;
  Shard& operator=(const Shard&) = delete;
  ~Shard() {
    if (!file_.empty()) munmap(file_.data(), file_.size());
  }

  absl::Status Open(const std::string& path) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return absl::ErrnoToStatus(errno, absl::StrCat("cannot open ", path));
    const absl::Cleanup closer = [&] { close(descriptor); };
    struct stat info = {};
    if (fstat(descriptor, &info) != 0 || !S_ISREG(info.st_mode) || info.st_size < sizeof(uint64_t)) {
      return absl::DataLossError(absl::StrCat(path, " is empty or not a safetensors file"));
    }
    void* address = mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (address == MAP_FAILED) return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", path));
    file_ = {static_cast<uint8_t*>(address), static_cast<size_t>(info.st_size)};
    const absl::Status status = ParseHeader();
    return status.ok() ? status : absl::DataLossError(absl::StrCat(path, ": ", status.message()));
  }

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  void ReleasePages() const { madvise(file_.data(), file_.size(), MADV_DONTNEED); }

 private:
  absl::Status ParseHeader() {
    if (std::memcmp(file_.data(), "version ", sizeof(uint64_t)) == 0) {
      return absl::DataLossError("this is a Git LFS pointer, not the weights; run `git lfs pull`");
    }
    uint64_t header_bytes = 0;
    std::memcpy(&header_bytes, file_.data(), sizeof(header_bytes));
    const std::span<const uint8_t> rest = file_.subspan(sizeof(header_bytes));
    if (header_bytes > std::min(kMaxHeaderBytes, rest.size())) {
      return absl::DataLossError(
          "the header's length is impossible; the file is truncated or not safetensors");
    }
    json header = json::parse(rest.data(), rest.data() + header_bytes, nullptr, /*allow_exceptions=*/false);
    if (!header.is_object()) return absl::DataLossError("the header is not a JSON object");
    header.erase("__metadata__");
    for (auto& [name, entry] : header.items()) {
      absl::StatusOr<StoredTensor> tensor = ParseEntry(entry, rest.subspan(header_bytes));
      if (!tensor.ok())
        return absl::DataLossError(absl::StrCat("tensor ", name, " ", tensor.status().message()));
      tensors_.emplace(name, *std::move(tensor));
    }
    return CheckNoOverlap();
  }

  absl::Status CheckNoOverlap() const {
    std::multimap<const uint8_t*, const std::pair<const std::string, StoredTensor>*> by_start;
    for (const auto& entry : tensors_) {
      if (!entry.second.bytes.empty()) by_start.emplace(entry.second.bytes.data(), &entry);
    }
    const uint8_t* end = file_.data();
    for (const auto& [start, entry] : by_start) {
      if (start < end) return absl::DataLossError(absl::StrCat("tensor ", entry->first, " overlaps another"));
      end = start + entry->second.bytes.size();
    }
    return absl::OkStatus();
  }

  std::span<uint8_t> file_;
  std::map<std::string, StoredTensor> tensors_;
};

Checkpoint::Checkpoint(std::filesystem::path folder) : folder_(std::move(folder)) {}
Checkpoint::~Checkpoint() = default;

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::Open(const std::filesystem::path& folder) {
  auto checkpoint = absl::WrapUnique(new Checkpoint(folder));
  absl::StatusOr<json> index = ReadJsonObject(folder / kSafetensorsIndex);
  if (absl::IsNotFound(index.status())) {
    const absl::StatusOr<const Shard*> shard = checkpoint->OpenShard(kSingleFile);
    if (absl::IsNotFound(shard.status())) {
      return absl::NotFoundError(absl::StrCat(folder.string(), " has neither ", kSingleFile, " nor ",
                                              kSafetensorsIndex,
                                              "; weights must be in the safetensors format"));
    }
    RETURN_IF_ERROR(shard.status());
    for (const auto& [name, tensor] : (*shard)->tensors()) checkpoint->shard_names_[name] = kSingleFile;
    return checkpoint;
  }
  RETURN_IF_ERROR(index.status());
  const json& weight_map = (*index)["weight_map"];
  if (!weight_map.is_object())
    return absl::DataLossError(absl::StrCat(kSafetensorsIndex, " has no weight_map"));
  for (const auto& [name, value] : weight_map.items()) {
    const std::filesystem::path shard = value.is_string() ? value.get<std::string>() : "";
    if (shard.empty() || shard.is_absolute() || *shard.lexically_normal().begin() == "..") {
      return absl::DataLossError(absl::StrCat(kSafetensorsIndex, " puts ", name, " in ", value.dump(),
                                              ", which is not a file in the model's folder"));
    }
    checkpoint->shard_names_[name] = shard.string();
  }
  return checkpoint;
}

std::vector<std::string> Checkpoint::Names() const {
  std::vector<std::string> names;
  names.reserve(shard_names_.size());
  for (const auto& [name, shard] : shard_names_) names.push_back(name);
  return names;
}

absl::StatusOr<const Checkpoint::Shard*> Checkpoint::OpenShard(const std::string& name) {
  if (!shards_.contains(name)) {
    auto shard = std::make_unique<Shard>();
    RETURN_IF_ERROR(shard->Open(folder_ / name));
    shards_[name] = std::move(shard);
  }
  return shards_[name].get();
}

absl::StatusOr<const StoredTensor*> Checkpoint::Find(const std::string& name) {
  if (!Has(name)) return absl::NotFoundError(absl::StrCat("the checkpoint has no tensor ", name));
  ASSIGN_OR_RETURN(const Shard* shard, OpenShard(shard_names_[name]));
  const auto found = shard->tensors().find(name);
  if (found == shard->tensors().end()) {
    return absl::DataLossError(absl::StrCat(kSafetensorsIndex, " puts ", name, " in ", shard_names_[name],
                                            ", which does not have it"));
  }
  return &found->second;
}

void Checkpoint::ReleasePages() {
  for (const auto& [name, shard] : shards_) shard->ReleasePages();
}

}  // namespace turnout
