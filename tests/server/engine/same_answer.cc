#include "tests/server/engine/same_answer.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "server/engine/engine.h"
#include "tests/server/engine/test_layout.h"

namespace turnout {
namespace {

// Prompts on both sides of page and window boundaries, two with a shared start, under every sampling rule.
std::vector<TokenRequest> Workload() {
  std::vector<TokenRequest> requests = {RandomRequest(1, 70, 30), RandomRequest(1, 97, 12),
                                        RandomRequest(2, 1, 70),  RandomRequest(3, 32, 40),
                                        RandomRequest(4, 45, 3),  RandomRequest(5, 9, 60)};
  requests[1].sampling = {.temperature = 0.8F, .top_k = 40, .top_p = 0.9F, .seed = 11};
  requests[2].sampling = {.min_p = 0.02F, .seed = 11, .choice = 2};
  requests[3].sampling = {.repetition_penalty = 1.3F, .presence_penalty = 0.5F, .frequency_penalty = 0.25F};
  requests[4].prompt_logprobs = true;
  requests[5].sampling = {.logit_bias = {{7, 100.0F}, {200, 1.0F}}, .seed = 5};
  requests[5].stop_tokens = {7};
  requests[5].min_tokens = 35;
  for (TokenRequest& request : requests) request.top_logprobs = 3;
  return requests;
}

class Comparison {
 public:
  // The answers to compare with come from running each request alone, in one chunk, with nothing cached.
  explicit Comparison(const SameAnswerCase& tested) : tested_(tested), model_(tested.family) {
    LayoutOptions options = Options();
    options.engine.step_samples = options.engine.step_rows;
    options.engine.plan_ahead = false;
    TestLayout layout(options, tested_.make_backend);
    for (TokenRequest request : Workload()) {
      request.cache_key = std::to_string(expected_.size());
      expected_.push_back(layout.Run(request));
      EXPECT_EQ(expected_.back().error, absl::OkStatus());
    }
    // Equality would say little of a model that always gave the same answer.
    std::set<float> logprobs;
    for (const SampleResult& result : expected_[0].output) logprobs.insert(result.chosen.logprob);
    EXPECT_GT(logprobs.size(), 20);
  }

  LayoutOptions Options() const {
    LayoutOptions options = model_.Options();
    options.model.weights = tested_.weights;
    options.model.kv = tested_.kv;
    return options;
  }

  std::vector<Transcript> ExpectSame(TestLayout& layout) const {
    std::vector<Transcript> actual = layout.RunTogether(Workload());
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_EQ(actual[i].finish, expected_[i].finish) << "request " << i << ": " << actual[i].error;
      EXPECT_TRUE(actual[i].scores == expected_[i].scores) << "request " << i;
      const auto differing = std::ranges::mismatch(actual[i].output, expected_[i].output).in1;
      EXPECT_TRUE(actual[i].output == expected_[i].output)
          << "request " << i << " differs from token " << differing - actual[i].output.begin();
    }
    return actual;
  }

  void ExpectSame(const LayoutOptions& options) const {
    TestLayout layout(options, tested_.make_backend);
    ExpectSame(layout);
  }

  const Transcript& expected(int request) const { return expected_[request]; }

 private:
  SameAnswerCase tested_;
  TinyModel model_;
  std::vector<Transcript> expected_;
};

TEST_P(SameAnswer, InABatchForAnyThreadsAndChunks) {
  const Comparison comparison(GetParam());
  for (const auto& [threads, rows, plan_ahead] :
       {std::tuple(1, 256, false), {2, 256, true}, {3, 33, false}, {1, 7, true}, {1, 1, false}}) {
    SCOPED_TRACE(absl::StrCat(threads, " threads, ", rows, " rows", plan_ahead ? ", planning ahead" : ""));
    LayoutOptions options = comparison.Options();
    options.threads = threads;
    options.engine.step_rows = rows;
    options.engine.plan_ahead = plan_ahead;
    comparison.ExpectSame(options);
  }
}

TEST_P(SameAnswer, FromTheCacheAndAfterAReplay) {
  const Comparison comparison(GetParam());
  TestLayout layout(comparison.Options(), GetParam().make_backend);
  EXPECT_EQ(comparison.ExpectSame(layout)[0].cached_tokens, 0);
  EXPECT_EQ(comparison.ExpectSame(layout)[1].cached_tokens, 96);

  constexpr int kKept = 10;
  for (const int index : {1, 3, 5}) {
    const Transcript& whole = comparison.expected(index);
    TokenRequest replay = Workload()[index];
    replay.generated = whole.tokens();
    replay.generated.resize(kKept);
    EXPECT_TRUE(layout.Run(replay).output == std::vector(whole.output.begin() + kKept, whole.output.end()))
        << "request " << index;
  }
}

TEST_P(SameAnswer, AfterPreemption) {
  const Comparison comparison(GetParam());
  for (const bool plan_ahead : {false, true}) {
    LayoutOptions options = comparison.Options();
    options.engine.kv_tokens = 6 * kPageTokens;
    options.engine.plan_ahead = plan_ahead;
    TestLayout layout(options, GetParam().make_backend);
    comparison.ExpectSame(layout);

    // Each of these starts on one page and ends on five.
    std::vector<TokenRequest> colliding = {Workload()[2], Workload()[2]};
    colliding[0].max_tokens = colliding[1].max_tokens = 130;
    colliding[1].cache_key = "apart";
    const auto& engine = dynamic_cast<const Engine&>(layout.backend());
    const int64_t preemptions_before = engine.preemptions();
    // The test's thread could be so slow that the first has ended before the second arrives.
    for (int attempt = 0; attempt < 50 && engine.preemptions() == preemptions_before; ++attempt) {
      const std::vector<Transcript> pair = layout.RunTogether(colliding);
      EXPECT_EQ(pair[0].output.size(), 130);
      EXPECT_TRUE(pair[0].output == pair[1].output);
    }
    EXPECT_GT(engine.preemptions(), preemptions_before);
  }
}

TEST_P(SameAnswer, WithExpertWorkers) {
  const Comparison comparison(GetParam());
  for (const int workers : {2, 3}) {
    SCOPED_TRACE(absl::StrCat(workers, " expert workers"));
    LayoutOptions options = comparison.Options();
    options.expert_workers = workers;
    comparison.ExpectSame(options);
  }
}

}  // namespace

void PrintTo(const SameAnswerCase& tested, std::ostream* stream) {
  *stream << tested.family << "_" << Name(tested.weights.value_or(WeightFormat::kBf16)) << "_kv_"
          << Name(tested.kv);
}

std::vector<SameAnswerCase> SameAnswerCases(const BackendFactory& make_backend) {
  return {{make_backend, "gpt_oss"},
          {make_backend, "gpt_oss", WeightFormat::kInt4, KvFormat::kInt8},
          {make_backend, "qwen3_moe", WeightFormat::kInt8}};
}

std::string SameAnswerName(const testing::TestParamInfo<SameAnswerCase>& info) {
  return testing::PrintToString(info.param);
}

}  // namespace turnout
