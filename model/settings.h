// Typed, range-checked access to a JSON object of settings.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace turnout {

absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& file);

// A bad or missing value gives a harmless stand-in and is remembered in `status`, so that a reader checks
// once, at the end. Null counts as missing.
class Settings {
 public:
  // `where` starts each error message.
  Settings(nlohmann::json object, std::string where) : object_(std::move(object)), where_(std::move(where)) {}

  const absl::Status& status() const { return status_; }
  void Fail(std::string_view message);

  // Gives null if the key is missing.
  const nlohmann::json& Get(const std::string& key);
  bool Has(const std::string& key) { return !Get(key).is_null(); }

  int Int(const std::string& key, int low, int high);
  double Number(const std::string& key, double low, double high);
  double Positive(const std::string& key) { return Number(key, 1e-30, 1e30); }
  double Positive(const std::string& key, double fallback) { return Has(key) ? Positive(key) : fallback; }
  bool Flag(const std::string& key, bool fallback = false);
  std::string Text(const std::string& key);
  // A list of integers that are not negative, one such integer, or nothing.
  std::vector<int> Indices(const std::string& key);

  // The keys that have a value and that nothing has asked for.
  std::vector<std::string> UnreadKeys() const;

 private:
  void Reject(const std::string& key, std::string_view expected);

  nlohmann::json object_;
  std::string where_;
  absl::flat_hash_set<std::string> read_;
  absl::Status status_;
};

}  // namespace turnout
