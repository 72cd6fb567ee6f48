// Single HTTP requests to a model hub.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "model/hub.h"

namespace turnout {

struct RemoteFile {
  std::string url;
  std::string commit;
  std::string etag;    // The blob's name in the cache: the SHA-256 of a large file, or else a Git hash.
  int64_t bytes = -1;  // Negative if the hub does not say.
};

// NotFound, PermissionDenied, or Unavailable if the hub cannot be reached.
absl::StatusOr<RemoteFile> DescribeRemoteFile(std::string_view repository, std::string_view revision,
                                              std::string_view name, const HubOptions& options);

// Goes on from what `partial` already holds, and retries. On success it holds the whole file, checked.
// `label` is for the progress bar.
absl::Status Download(const RemoteFile& file, const std::filesystem::path& partial, std::string_view label,
                      const HubOptions& options);

}  // namespace turnout
