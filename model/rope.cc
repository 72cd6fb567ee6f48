#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "model/settings.h"

namespace turnout {
namespace {

using nlohmann::json;

constexpr double kTurn = 2 * std::numbers::pi;

// `share` 0 keeps a frequency and 1 divides it by `factor`.
void SlowDown(float& frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>(frequency * (1 - share + share / factor));
}

void ScaleLlama3(Settings& settings, double original_positions, RopeSpec& rope) {
  const double factor = settings.Positive("factor");
  const double low = settings.Positive("low_freq_factor");
  const double high = settings.Positive("high_freq_factor");
  if (high < low) settings.Fail("high_freq_factor is below low_freq_factor");
  for (float& frequency : rope.radians_per_position) {
    const double turns = original_positions * frequency / kTurn;
    SlowDown(frequency, factor, (high - turns) / std::max(high - low, 1e-9));
  }
}

void ScaleYarn(Settings& settings, double theta, double original_positions, double factor, RopeSpec& rope) {
  const auto magnitude = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double mscale = settings.Has("mscale") ? settings.Number("mscale", 0, 1e6) : 0;
  const double mscale_all = settings.Has("mscale_all_dim") ? settings.Number("mscale_all_dim", 0, 1e6) : 0;
  rope.attention_factor = static_cast<float>(settings.Positive(
      "attention_factor",
      mscale > 0 && mscale_all > 0 ? magnitude(mscale) / magnitude(mscale_all) : magnitude(1)));

  // The pair of dimensions that makes this many turns over the original context.
  const auto pair_with = [&](double turns) {
    return rope.rotary_dim() * std::log(original_positions / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_with(settings.Positive("beta_fast", 32));
  double last = pair_with(settings.Positive("beta_slow", 1));
  if (settings.Flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, rope.rotary_dim() - 1.0);
  for (int pair = 0; pair < rope.radians_per_position.size(); ++pair) {
    SlowDown(rope.radians_per_position[pair], factor,
             (pair - first) / (first == last ? 0.001 : last - first));
  }
}

}  // namespace

absl::StatusOr<RopeSpec> ReadRopeSpec(Settings& config, int head_dim, int& max_positions) {
  const std::string key = config.Get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  json parameters = config.Has(key) ? config.Get(key) : json::object();
  if (!parameters.is_object()) config.Fail(absl::StrCat(key, " must be an object"));
  RETURN_IF_ERROR(config.status());
  // As in Transformers, the top level supplies these two and overrides the third.
  for (const char* name : {"rope_theta", "partial_rotary_factor"}) parameters.emplace(name, config.Get(name));
  constexpr char kOriginal[] = "original_max_position_embeddings";
  if (config.Has(kOriginal)) parameters[kOriginal] = config.Get(kOriginal);
  Settings settings(std::move(parameters), absl::StrCat("config.json: ", key));

  if (settings.Positive("partial_rotary_factor", 1) != 1) settings.Fail("partial_rotary_factor must be 1");
  const double theta = settings.Number("rope_theta", 1.001, 1e30);
  RopeSpec rope;
  for (int dim = 0; dim < head_dim; dim += 2) {
    const float exponent = static_cast<float>(dim) / static_cast<float>(head_dim);
    rope.radians_per_position.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }

  std::string type = settings.Has("type") ? settings.Text("type") : "default";
  if (settings.Has("rope_type")) type = settings.Text("rope_type");
  const double original_positions = settings.Positive(kOriginal, max_positions);
  if (type == "linear") {
    for (float& frequency : rope.radians_per_position) SlowDown(frequency, settings.Positive("factor"), 1);
  } else if (type == "llama3") {
    ScaleLlama3(settings, original_positions, rope);
  } else if (type == "yarn") {
    const double factor = settings.Positive("factor", max_positions / original_positions);
    ScaleYarn(settings, theta, original_positions, factor, rope);
    max_positions =
        static_cast<int>(std::clamp<double>(factor * original_positions, max_positions, kMaxPositions));
  } else if (type != "default") {
    settings.Fail(
        absl::StrCat("the type \"", type, "\" is not supported; these are: default, linear, llama3, yarn"));
  }
  for (const std::string& unread : settings.UnreadKeys()) {
    settings.Fail(absl::StrCat(unread, " is not a setting of the type \"", type, "\""));
  }
  RETURN_IF_ERROR(settings.status());
  return rope;
}

std::vector<float> RopeTable(const RopeSpec& rope, int positions) {
  const size_t pairs = rope.radians_per_position.size();
  std::vector<float> table(2 * pairs * positions);
  for (int position = 0; position < positions; ++position) {
    float* row = &table[2 * pairs * position];
    for (size_t pair = 0; pair < pairs; ++pair) {
      // The angle is rounded to f32, as it was when the model was trained.
      const float angle = static_cast<float>(position) * rope.radians_per_position[pair];
      row[pair] = std::cos(angle) * rope.attention_factor;
      row[pairs + pair] = std::sin(angle) * rope.attention_factor;
    }
  }
  return table;
}

}  // namespace turnout
