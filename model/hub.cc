#include "model/hub.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <set>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "model/download.h"
#include "model/safetensors.h"
#include "model/settings.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfig = "config.json";
constexpr std::string_view kSingleShard = "model.safetensors";
// The configuration comes last, so that a snapshot that has it is not one that was interrupted.
constexpr std::string_view kSmallFiles[] = {
    "generation_config.json", "tokenizer.json",
    "tokenizer_config.json",  "special_tokens_map.json",
    "chat_template.jinja",    "additional_chat_templates/tool_use.jinja",
    kSafetensorsIndex,        kConfig};

std::string Environment(const char* name, std::string fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : std::move(fallback);
}

// Env files and manifests leave "~" for the program to expand.
fs::path EnvironmentPath(const char* name, const fs::path& fallback) {
  const std::string path = Environment(name, fallback);
  return path.starts_with("~/") ? Environment("HOME") + path.substr(1) : path;
}

std::string FirstWord(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

// Plain words joined by slashes, so that it can be part of a path and of a URL.
bool IsSafeName(std::string_view name) {
  return std::ranges::all_of(
      std::vector<std::string_view>(absl::StrSplit(name, '/')), [](std::string_view part) {
        return !part.empty() && part[0] != '.' && std::ranges::all_of(part, [](char c) {
          return absl::ascii_isalnum(c) || absl::StrContains("-_.", c);
        });
      });
}

// One commit of one repository, in the cache layout of huggingface_hub. Filesystem errors are thrown.
class Snapshot {
 public:
  Snapshot(std::string repository, const HubOptions& options)
      : options_(options),
        repository_(std::move(repository)),
        root_(options.cache / ("models--" + absl::StrReplaceAll(repository_, {{"/", "--"}}))) {}

  ModelFiles files() const { return {folder(), repository_, commit_}; }
  void set_commit(std::string commit) { commit_ = std::move(commit); }

  absl::Status Resolve(const std::string& revision) {
    const fs::path ref = root_ / "refs" / revision;
    commit_ = fs::exists(ref) ? FirstWord(ref) : revision;
    if (!Has(kConfig)) {
      if (options_.offline) return Offline(kConfig);
      ASSIGN_OR_RETURN(const RemoteFile config, DescribeRemoteFile(repository_, revision, kConfig, options_));
      commit_ = config.commit;
      RETURN_IF_ERROR(FetchSmallFiles());
      return revision == commit_ ? absl::OkStatus() : WriteRef(ref);
    }
    if (options_.offline || HasSmallFiles()) return absl::OkStatus();
    // Another program cached only a part. It may be all there is, so it is worth trying without the hub.
    const absl::Status status = FetchSmallFiles();
    return Has("tokenizer.json") ? absl::OkStatus() : status;
  }

  absl::Status Fetch(std::string_view name) const {
    if (Has(name)) return absl::OkStatus();
    if (options_.offline) return Offline(name);
    ASSIGN_OR_RETURN(const RemoteFile file, DescribeRemoteFile(repository_, commit_, name, options_));
    const fs::path blob = root_ / "blobs" / file.etag;
    const fs::path link = folder() / name;
    fs::create_directories(blob.parent_path());
    fs::create_directories(link.parent_path());
    return WithLock(file.etag, [&]() -> absl::Status {
      if (!fs::exists(blob)) {
        const fs::path partial = blob.string() + ".incomplete";
        RETURN_IF_ERROR(Download(file, partial, name, options_));
        fs::rename(partial, blob);
      }
      if (!Has(name)) {
        fs::remove(link);  // It may dangle.
        fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
      }
      return absl::OkStatus();
    });
  }

  bool Has(std::string_view name) const { return fs::exists(folder() / name); }

 private:
  fs::path folder() const { return root_ / "snapshots" / commit_; }
  fs::path AbsenceMark(std::string_view name) const { return root_ / ".no_exist" / commit_ / name; }
  bool IsSettled(std::string_view name) const { return Has(name) || fs::exists(AbsenceMark(name)); }

  // Other programs do not always record which files a model lacks, so one of two alternatives is enough.
  bool HasSmallFiles() const {
    const auto config = ReadJsonObject(folder() / "tokenizer_config.json");
    return IsSettled("generation_config.json") && IsSettled("tokenizer.json") &&
           IsSettled("tokenizer_config.json") &&
           (IsSettled("chat_template.jinja") || (config.ok() && config->contains("chat_template"))) &&
           (IsSettled(kSafetensorsIndex) || Has(kSingleShard));
  }

  absl::Status FetchSmallFiles() const {
    for (const std::string_view name : kSmallFiles) {
      if (name != kConfig && IsSettled(name)) continue;
      const absl::Status status = Fetch(name);
      if (absl::IsNotFound(status) && name != kConfig) {
        fs::create_directories(AbsenceMark(name).parent_path());
        const std::ofstream mark(AbsenceMark(name));
      } else if (!status.ok()) {
        return status;
      }
    }
    return absl::OkStatus();
  }

  absl::Status WriteRef(const fs::path& ref) const {
    fs::create_directories(ref.parent_path());
    return WithLock("refs", [&] {
      const fs::path draft = root_ / "ref.incomplete";
      if (!(std::ofstream(draft) << commit_ << std::flush)) return absl::ErrnoToStatus(errno, draft.string());
      fs::rename(draft, ref);
      return absl::OkStatus();
    });
  }

  // For blobs, this is the lock that huggingface_hub takes.
  absl::Status WithLock(const std::string& name, absl::FunctionRef<absl::Status()> work) const {
    const fs::path path = options_.cache / ".locks" / root_.filename() / (name + ".lock");
    fs::create_directories(path.parent_path());
    const int lock = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (lock < 0) return absl::ErrnoToStatus(errno, path.string());
    const absl::Cleanup unlock = [lock] { close(lock); };
    if (flock(lock, LOCK_EX | LOCK_NB) != 0) {
      if (options_.show_progress) absl::FPrintF(stderr, "Waiting for another download of %s\n", repository_);
      if (flock(lock, LOCK_EX) != 0) return absl::ErrnoToStatus(errno, path.string());
    }
    return work();
  }

  absl::Status Offline(std::string_view name) const {
    return absl::FailedPreconditionError(absl::StrCat(
        name, " is not in the cache at ", options_.cache.string(), ", and HF_HUB_OFFLINE is set"));
  }

  const HubOptions& options_;
  std::string repository_;
  fs::path root_;
  std::string commit_;
};

// Runs `work`, and words any failure for the user. `missing` explains a 404.
absl::Status Explained(std::string_view model, std::string_view missing,
                       absl::FunctionRef<absl::Status()> work) {
  absl::Status status;
  try {
    status = work();
  } catch (const fs::filesystem_error& error) {
    status = absl::FailedPreconditionError(error.what());
  }
  if (status.ok()) return status;
  std::string_view hint;
  if (absl::IsNotFound(status)) hint = missing;
  if (absl::IsUnavailable(status)) hint = "; check the network and run again, which resumes the download";
  if (absl::IsPermissionDenied(status))
    hint = "; check the name, and set HF_TOKEN if the model is gated or private";
  return absl::Status(status.code(), absl::StrCat("cannot get ", model, ": ", status.message(), hint));
}

}  // namespace

HubOptions HubOptions::FromEnvironment() {
  const fs::path caches = EnvironmentPath("XDG_CACHE_HOME", "~/.cache");
  const fs::path home = EnvironmentPath("HF_HOME", caches / "huggingface");
  const std::string offline = absl::AsciiStrToUpper(Environment("HF_HUB_OFFLINE"));
  HubOptions options;
  options.cache = EnvironmentPath("HF_HUB_CACHE", home / "hub");
  options.endpoint = std::string(absl::StripSuffix(Environment("HF_ENDPOINT", options.endpoint), "/"));
  options.token = absl::StripAsciiWhitespace(
      Environment("HF_TOKEN", FirstWord(EnvironmentPath("HF_TOKEN_PATH", home / "token"))));
  options.ca_file = Environment("SSL_CERT_FILE");
  options.offline = offline == "1" || offline == "ON" || offline == "YES" || offline == "TRUE";
  return options;
}

absl::StatusOr<ModelFiles> ResolveModel(std::string_view model, const HubOptions& options) {
  std::error_code error;
  if (fs::is_directory(model, error)) return ModelFiles{.folder = model};
  if (fs::exists(model, error)) {
    return absl::InvalidArgumentError(
        absl::StrCat(model, " is a file; give the folder that holds config.json"));
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(model, absl::MaxSplits('@', 1));
  const std::string revision = parts.second.empty() ? "main" : parts.second;
  if (!IsSafeName(parts.first) || std::ranges::count(parts.first, '/') > 1 || !IsSafeName(revision)) {
    return absl::NotFoundError(
        absl::StrCat(model, " is neither a folder nor a model name such as owner/name"));
  }
  Snapshot snapshot(parts.first, options);
  RETURN_IF_ERROR(Explained(model, "; it is not a folder, and the hub has no such model with a config.json",
                            [&] { return snapshot.Resolve(revision); }));
  return snapshot.files();
}

absl::Status FetchWeights(const ModelFiles& files, const HubOptions& options,
                          const std::function<bool(std::string_view)>& wants_tensor) {
  if (files.repository.empty()) return absl::OkStatus();
  Snapshot snapshot(files.repository, options);
  snapshot.set_commit(files.commit);
  return Explained(files.repository, "; the weights must be in safetensors files", [&]() -> absl::Status {
    if (!snapshot.Has(kSafetensorsIndex)) return snapshot.Fetch(kSingleShard);
    ASSIGN_OR_RETURN(const auto checkpoint, Checkpoint::Open(files.folder));
    std::set<std::string> shards;
    for (const auto& [tensor, shard] : checkpoint->shard_names()) {
      if (!wants_tensor || wants_tensor(tensor)) shards.insert(shard);
    }
    for (const std::string& shard : shards) RETURN_IF_ERROR(snapshot.Fetch(shard));
    return absl::OkStatus();
  });
}

}  // namespace turnout
