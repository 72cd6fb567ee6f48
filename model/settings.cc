#include "model/settings.h"

#include <cerrno>
#include <cmath>
#include <fstream>
#include <limits>

#include "absl/strings/str_cat.h"

namespace turnout {

using nlohmann::json;

absl::StatusOr<json> ReadJsonObject(const std::filesystem::path& file) {
  std::ifstream stream(file);
  if (!stream) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", file.string()));
  try {
    json value = json::parse(stream);
    if (value.is_object()) return value;
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " is not a JSON object"));
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " is not valid JSON: ", error.what()));
  }
}

void Settings::Fail(std::string_view message) {
  status_.Update(absl::InvalidArgumentError(absl::StrCat(where_, ": ", message)));
}

void Settings::Reject(const std::string& key, std::string_view expected) {
  Fail(Has(key) ? absl::StrCat(key, " is ", Get(key).dump().substr(0, 80), " but must be ", expected)
                : absl::StrCat(key, " is missing"));
}

const json& Settings::Get(const std::string& key) {
  read_.insert(key);
  return object_[key];
}

int Settings::Int(const std::string& key, int low, int high) {
  const double value = Get(key).is_number() ? Get(key).get<double>() : NAN;
  if (value >= low && value <= high && value == std::floor(value)) return static_cast<int>(value);
  Reject(key, absl::StrCat("an integer from ", low, " to ", high));
  return low;
}

double Settings::Number(const std::string& key, double low, double high) {
  const double value = Get(key).is_number() ? Get(key).get<double>() : NAN;
  if (value >= low && value <= high) return value;
  Reject(key, absl::StrCat("a number from ", low, " to ", high));
  return low;
}

bool Settings::Flag(const std::string& key, bool fallback) {
  if (Get(key).is_boolean()) return Get(key).get<bool>();
  if (Has(key)) Reject(key, "true or false");
  return fallback;
}

std::string Settings::Text(const std::string& key) {
  if (Get(key).is_string()) return Get(key).get<std::string>();
  Reject(key, "a string");
  return "";
}

std::vector<int> Settings::Indices(const std::string& key) {
  std::vector<int> indices;
  for (const json& item : Get(key)) {  // A scalar iterates as itself, and null as nothing.
    if (item.is_number_unsigned() && item.get<uint64_t>() <= std::numeric_limits<int>::max()) {
      indices.push_back(item.get<int>());
    } else {
      Reject(key, "a list of integers that are not negative");
    }
  }
  return indices;
}

std::vector<std::string> Settings::UnreadKeys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object_.items()) {
    if (!read_.contains(key) && !value.is_null()) keys.push_back(key);
  }
  return keys;
}

}  // namespace turnout
