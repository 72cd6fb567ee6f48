#include "server/engine/host_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_split.h"

namespace turnout {
namespace {

struct CgroupFiles {
  std::string_view controller;  // As /proc/self/cgroup lists it, and its folder in /sys/fs/cgroup.
  std::string_view limit;
  std::string_view usage;
  std::string_view active_file;  // This and the next are keys of memory.stat.
  std::string_view inactive_file;
};

constexpr CgroupFiles kCgroupVersions[] = {
    {"", "memory.max", "memory.current", "active_file", "inactive_file"},
    {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"},
};

// The number after the word `key`, or with no key, at the start. An unlimited cgroup has "max" in its place.
std::optional<int64_t> ReadNumber(const std::filesystem::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::optional<int64_t> Headroom(const std::filesystem::path& group, const CgroupFiles& files) {
  const std::optional<int64_t> limit = ReadNumber(group / files.limit);
  if (!limit) return std::nullopt;
  const int64_t file_cache = ReadNumber(group / "memory.stat", files.active_file).value_or(0) +
                             ReadNumber(group / "memory.stat", files.inactive_file).value_or(0);
  return *limit - std::max<int64_t>(0, ReadNumber(group / files.usage).value_or(0) - file_cache);
}

}  // namespace

int64_t AvailableHostBytes(const std::filesystem::path& root) {
  int64_t available = ReadNumber(root / "proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    for (const CgroupFiles& files : kCgroupVersions) {
      if (fields.size() < 3 || fields[1] != files.controller) continue;
      for (auto group = std::filesystem::path(fields[2]).relative_path();; group = group.parent_path()) {
        const std::optional<int64_t> room =
            Headroom(root / "sys/fs/cgroup" / files.controller / group, files);
        available = std::min(available, room.value_or(available));
        if (group.empty()) break;
      }
    }
  }
  return std::max<int64_t>(available, 0);
}

}  // namespace turnout
