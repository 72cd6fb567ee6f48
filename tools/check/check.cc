#include "tools/check/check.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/reference/reference_backend.h"
#include "tools/check/sampler_check.h"
#include "tools/check/test_layer.h"

namespace turnout {
namespace {

// For the worst row. Rounding to bf16 or int8 several times over gives 1-3%; a wrong index gives tens.
constexpr double kRowLimit = 0.05;
// The last positions of each sequence, whose logits are compared.
constexpr int kSampled = 3;

// The greatest |got - expected| / |expected| among the rows of `width` that `counts`.
template <typename Predicate>
double WorstRowError(const std::vector<float>& got, const std::vector<float>& expected, int width,
                     Predicate counts) {
  if (got.size() != expected.size()) return INFINITY;
  double worst = 0;
  for (size_t row = 0; row < got.size() / width; ++row) {
    if (!counts(row)) continue;
    double difference = 0;
    double size = 0;
    for (size_t i = row * width; i < (row + 1) * width; ++i) {
      difference += std::pow(got[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    worst = std::isnan(difference) ? INFINITY : std::max(worst, std::sqrt(difference / size));
  }
  return worst;
}

// All sequences in one step, with the experts as on another worker.
struct WholeRun {
  Batch batch;
  RoutedRows routed;
  std::vector<float> logits;  // [sequence][kSampled][vocab]
};

absl::StatusOr<WholeRun> RunWhole(TestLayer& layer, const CheckCase& c) {
  WholeRun run;
  for (size_t sequence = 0; sequence < c.lengths.size(); ++sequence) {
    layer.AddSlice(run.batch, sequence, 0, c.lengths[sequence]);
    for (int i = kSampled; i > 0; --i)
      run.batch.samples.push_back({.row = static_cast<int>(run.batch.tokens.size()) - i});
  }
  RETURN_IF_ERROR(layer.Step(run.batch, &run.routed).status());
  ASSIGN_OR_RETURN(run.logits, layer.ReadLogits());
  return run;
}

// The same logits from uneven chunks and then decode steps: all sequences together, in graphs if the back end
// has them, and the first sequence's last position alone. Each decode step takes its tokens from the one
// before.
absl::StatusOr<std::vector<float>> RunInPieces(TestLayer& layer, const CheckCase& c) {
  const int sequences = c.lengths.size();
  std::vector<int> done(sequences);
  for (int chunk = 1;; chunk = chunk * 5 + 12) {
    Batch batch;
    for (int s = 0; s < sequences; ++s) {
      const int end = std::min(done[s] + chunk + s % 2, c.lengths[s] - kSampled);
      if (end > done[s]) layer.AddSlice(batch, s, std::exchange(done[s], end), end);
    }
    if (batch.tokens.empty()) break;
    RETURN_IF_ERROR(layer.Step(batch).status());
  }

  std::vector<float> logits(size_t{1} * sequences * kSampled * c.vocab);
  const auto decode = [&](int step, int first, int end, bool pending) -> absl::Status {
    Batch batch;
    for (int s = first; s < end; ++s) {
      const int position = c.lengths[s] - kSampled + step;
      layer.AddSlice(batch, s, position, position + 1);
      if (pending) batch.tokens.back() = PendingToken(s);
      batch.samples.push_back({.row = s - first, .forced_token = layer.Token(s, position + 1)});
    }
    RETURN_IF_ERROR(layer.Step(batch).status());
    ASSIGN_OR_RETURN(const std::vector<float> rows, layer.ReadLogits());
    for (int s = first; s < end; ++s) {
      std::copy_n(&rows[size_t{1} * (s - first) * c.vocab], c.vocab,
                  &logits[(size_t{1} * s * kSampled + step) * c.vocab]);
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(decode(0, 0, sequences, false));
  RETURN_IF_ERROR(decode(1, 0, sequences, true));
  if (sequences > 1) {
    RETURN_IF_ERROR(decode(2, 1, sequences, true));
  }
  RETURN_IF_ERROR(decode(2, 0, 1, false));
  return logits;
}

// Every row's first pick is the last expert, which overflows its capacity. Most experts get nothing, and some
// picks belong to other workers.
absl::StatusOr<double> SkewedExpertsError(TestLayer& layer, TestLayer& reference, const CheckCase& c,
                                          std::vector<float> rows) {
  rows.resize(std::min<size_t>(rows.size(), size_t{150} * c.hidden));
  for (float& value : rows) value = RoundToBf16(value);
  std::vector<int32_t> picks(rows.size() / c.hidden * c.top_k, -1);
  for (size_t row = 0; row < rows.size() / c.hidden; ++row) {
    picks[row * c.top_k] = std::max(c.experts - 1, 0);
    if (c.top_k > 1 && row % 7 == 0) picks[row * c.top_k + 1] = 0;
  }
  ASSIGN_OR_RETURN(const auto got, layer.RunExperts({c.top_k, picks, layer.Encode(rows)}));
  ASSIGN_OR_RETURN(const auto expected, reference.RunExperts({c.top_k, picks, reference.Encode(rows)}));
  return WorstRowError(layer.Decode(got), reference.Decode(expected), c.hidden,
                       [&](size_t pick) { return picks[pick] >= 0; });
}

}  // namespace

absl::StatusOr<std::vector<CheckResult>> RunCheck(Backend& backend, const CheckCase& c) {
  const std::unique_ptr<Backend> reference_backend = MakeReferenceBackend();
  ASSIGN_OR_RETURN(const auto reference, TestLayer::Create(*reference_backend, c));
  ASSIGN_OR_RETURN(const auto layer, TestLayer::Create(backend, c));
  ASSIGN_OR_RETURN(const std::vector<float> pieces, RunInPieces(*layer, c));
  ASSIGN_OR_RETURN(const WholeRun got, RunWhole(*layer, c));
  ASSIGN_OR_RETURN(const WholeRun expected, RunWhole(*reference, c));

  // Rounding decides near ties, so a few picks differ; logits are compared where none does.
  const auto shared_picks = [&](size_t row) {
    const auto theirs = std::span(expected.routed.picks).subspan(row * c.top_k, c.top_k);
    return std::ranges::count_if(std::span(got.routed.picks).subspan(row * c.top_k, c.top_k),
                                 [&](int32_t pick) { return std::ranges::count(theirs, pick) == 1; });
  };
  double other_picks = 0;
  for (size_t row = 0; row < got.batch.tokens.size(); ++row) other_picks += c.top_k - shared_picks(row);
  double other_bits = 0;
  for (size_t i = 0; i < pieces.size(); ++i)
    other_bits += BitCast<uint32_t>(pieces[i]) != BitCast<uint32_t>(got.logits[i]);
  const std::vector<float> expected_rows = reference->Decode(expected.routed.rows);
  ASSIGN_OR_RETURN(const double experts_error, SkewedExpertsError(*layer, *reference, c, expected_rows));

  std::vector<CheckResult> results = {
      {"attention",
       WorstRowError(layer->Decode(got.routed.rows), expected_rows, c.hidden, [](size_t) { return true; }),
       kRowLimit},
      {"share of other picks", other_picks / got.routed.picks.size(), 0.04},
      {"skewed experts", experts_error, kRowLimit},
      {"logits",
       WorstRowError(got.logits, expected.logits, c.vocab,
                     [&](size_t sample) { return shared_picks(got.batch.samples[sample].row) == c.top_k; }),
       kRowLimit},
      {"logits that depend on batching", other_bits, 0}};
  if (c.sampler_trials > 0) {
    ASSIGN_OR_RETURN(const std::vector<CheckResult> sampling, CheckSampler(*layer, c));
    results.insert(results.end(), sampling.begin(), sampling.end());
  }
  return results;
}

absl::Status CheckBackend(Backend& backend, CheckSize size, std::ostream* report) {
  absl::Status status;
  for (const CheckCase& tested : CheckCases(size)) {
    ASSIGN_OR_RETURN(const std::vector<CheckResult> results, RunCheck(backend, tested));
    for (const auto& result : results) {
      if (report != nullptr) {
        *report << absl::StrFormat("%-4s %-26s %-31s %9.3g  (limit %g)", result.passed() ? "ok" : "FAIL",
                                   tested.name, result.name, result.error, result.limit)
                << '\n'
                << std::flush;
      }
      if (!result.passed()) {
        status.Update(absl::InternalError(
            absl::StrFormat("%s computes wrong numbers: in the case %s, \"%s\" is %g, over %g",
                            backend.Info().device, tested.name, result.name, result.error, result.limit)));
      }
    }
  }
  return status;
}

}  // namespace turnout
