#include <cmath>
#include <functional>
#include <limits>
#include <set>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/cpu_backend.h"
#include "server/engine/host_memory.h"
#include "server/engine/sampling_rules.h"
#include "tests/server/engine/same_answer.h"
#include "tests/server/engine/test_layout.h"

namespace turnout {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Ne;

INSTANTIATE_TEST_SUITE_P(Reference, SameAnswer, testing::ValuesIn(SameAnswerCases(MakeReference)),
                         SameAnswerName);

absl::StatusOr<std::unique_ptr<Backend>> MakeCpu(const std::string&, int threads) {
  return MakeCpuBackend(threads);
}

INSTANTIATE_TEST_SUITE_P(Cpu, SameAnswer, testing::ValuesIn(SameAnswerCases(MakeCpu)), SameAnswerName);

class EngineTest : public testing::Test {
 protected:
  TinyModel model_;
  LayoutOptions options_ = model_.Options();
};

TEST_F(EngineTest, ScoresOfAPromptAreTheLogprobsItWasGeneratedWith) {
  TestLayout layout(options_);
  TokenRequest request = RandomRequest(1, 5, 70);
  request.top_logprobs = 2;
  const Transcript generated = layout.Run(request);

  // Its pages are cached by now, and the scores take several steps.
  for (const int32_t token : generated.tokens()) request.prompt.push_back(token);
  request.prompt_logprobs = true;
  for (const int max_tokens : {0, 1}) {
    request.max_tokens = max_tokens;
    const Transcript scored = layout.Run(request);
    ASSERT_EQ(scored.scores.size(), 74);
    EXPECT_EQ(std::vector(scored.scores.begin() + 4, scored.scores.end()), generated.output);
    EXPECT_EQ(scored.output.size(), max_tokens);
    EXPECT_EQ(scored.finish, FinishReason::kLength);
  }
}

TEST_F(EngineTest, ARequestWithNothingToComputeEndsAtOnce) {
  TestLayout layout(options_);
  TokenRequest one_token = RandomRequest(1, 1, 0);
  one_token.prompt_logprobs = true;
  for (const Transcript& transcript : layout.RunTogether({one_token, RandomRequest(1, kTinyContext, 0)})) {
    EXPECT_EQ(transcript.finish, FinishReason::kLength);
    EXPECT_TRUE(transcript.scores.empty() && transcript.output.empty());
  }
}

TEST_F(EngineTest, TheContextShrinksToThePoolAndEndsTheOutput) {
  options_.engine.kv_tokens = 64;
  TestLayout layout(options_);
  EXPECT_EQ(layout.backend().Limits().context_tokens, 64);
  const std::vector<Transcript> results =
      layout.RunTogether({RandomRequest(1, 65, 1), RandomRequest(2, 63, std::numeric_limits<int>::max()),
                          RandomRequest(3, 64, 1)});
  EXPECT_THAT(results[0].error.message(), AllOf(HasSubstr("65"), HasSubstr("64")));
  EXPECT_EQ(results[1].output.size(), 1);
  EXPECT_EQ(results[1].finish, FinishReason::kLength);
  EXPECT_TRUE(absl::IsInvalidArgument(results[2].error));
}

TEST_F(EngineTest, AStopTokenIsBannedUntilMinTokens) {
  TestLayout layout(options_);
  TokenRequest request = RandomRequest(1, 5, 20);
  request.sampling.logit_bias = {{9, 100.0F}};
  request.stop_tokens = {9};
  request.min_tokens = 2;
  const Transcript transcript = layout.Run(request);
  EXPECT_THAT(transcript.tokens(), ElementsAre(Ne(9), Ne(9), 9));
  EXPECT_EQ(transcript.finish, FinishReason::kStop);
}

TEST_F(EngineTest, PenaltiesSeeTheLatestTokenWhenPlanningAhead) {
  options_.engine.plan_ahead = true;
  TestLayout layout(options_);
  TokenRequest request = RandomRequest(1, 5, 4);
  request.sampling.logit_bias = {{1, 400.0F}, {2, 300.0F}, {3, 200.0F}, {4, 100.0F}};
  request.sampling.presence_penalty = 1000;
  EXPECT_THAT(layout.Run(request).tokens(), ElementsAre(1, 2, 3, 4));
}

TEST_F(EngineTest, EachSeedAndChoiceHasItsOwnStream) {
  TestLayout layout(options_);
  std::set<std::vector<int32_t>> outputs;
  for (const auto& [seed, choice] : {std::pair(11, 0), {11, 1}, {12, 0}, {11, 0}}) {
    TokenRequest request = RandomRequest(1, 5, 12);
    request.sampling = {.temperature = 2, .seed = static_cast<uint64_t>(seed), .choice = choice};
    outputs.insert(layout.Run(request).tokens());
  }
  EXPECT_EQ(outputs.size(), 3);
}

TEST_F(EngineTest, ABadRequestFailsAloneAndNamesItsFault) {
  options_.model.sampled_tokens = kTinyVocab - 8;
  TestLayout layout(options_);
  const TokenRequest good{.prompt = {1, 2, 3}, .sampling = {.temperature = 100}, .max_tokens = 100};
  const uint64_t bystander = layout.Submit(good);
  const std::vector<std::pair<std::string, std::function<void(TokenRequest&)>>> faults = {
      {"empty", [](auto& request) { request.prompt.clear(); }},
      {"id -1", [](auto& request) { request.prompt[1] = -1; }},
      {"id 248", [](auto& request) { request.prompt[1] = kTinyVocab - 8; }},
      {"stop_token_ids", [](auto& request) { request.stop_tokens = {kTinyVocab}; }},
      {"logit_bias", [](auto& request) { request.sampling.logit_bias = {{-1, 1.0F}}; }},
      {"logit_bias", [](auto& request) { request.sampling.logit_bias = {{1, NAN}}; }},
      {"temperature", [](auto& request) { request.sampling.temperature = NAN; }},
      {"repetition_penalty", [](auto& request) { request.sampling.repetition_penalty = 0; }},
      {"top_logprobs", [](auto& request) { request.top_logprobs = kMaxTopLogprobs + 1; }},
      {"max_tokens", [](auto& request) { request.max_tokens = -1; }}};
  for (const auto& [name, spoil] : faults) {
    TokenRequest request = good;
    spoil(request);
    const absl::Status error = layout.Run(request).error;
    EXPECT_TRUE(absl::IsInvalidArgument(error)) << name;
    EXPECT_THAT(error.message(), HasSubstr(name));
  }
  EXPECT_THAT(layout.Await(bystander).tokens(),
              AllOf(testing::SizeIs(100), Each(testing::Lt(kTinyVocab - 8))));
}

// Acts from inside the sink, where the engine cannot move on meanwhile.
TEST_F(EngineTest, CancellingFreesAPlaceInAFullQueueWithinAStep) {
  options_.engine.max_requests = 2;
  const std::unique_ptr<TokenBackend> engine = *StartLayout(options_, MakeReference);
  const auto submit = [&](uint64_t id) {
    TokenRequest request = RandomRequest(1, 5, 10);
    request.id = id;
    engine->Submit(request);
  };
  std::vector<std::pair<uint64_t, absl::StatusCode>> endings;
  int tokens_of_first = 0;
  absl::Notification done;
  engine->SetSink([&](const std::vector<TokenEvent>& events) {
    for (const TokenEvent& event : events) {
      if (event.id == 1 && event.token && ++tokens_of_first == 1) {
        submit(2);
        submit(3);
        engine->Cancel(1);
      }
      if (event.finish == FinishReason::kNone) continue;
      endings.emplace_back(event.id, event.error.code());
      if (event.id == 1) submit(4);
      if (event.id == 4) done.Notify();
    }
  });
  submit(1);
  done.WaitForNotification();
  engine->SetSink(nullptr);
  using enum absl::StatusCode;
  EXPECT_THAT(endings, ElementsAre(FieldsAre(3, kResourceExhausted), FieldsAre(1, kCancelled),
                                   FieldsAre(2, kOk), FieldsAre(4, kOk)));
  EXPECT_EQ(tokens_of_first, 1);
}

TEST_F(EngineTest, AKvCacheBeyondTheMachineIsRefused) {
  options_.engine.kv_tokens = int64_t{1} << 40;
  EXPECT_THAT(StartLayout(options_, MakeReference).status().message(), HasSubstr("does not fit"));
}

TEST(SamplingRules, RepetitionCountsThePromptAndTheOtherPenaltiesDoNot) {
  SamplingRules rules({.prompt = {5, 3},
                       .generated = {4},
                       .sampling = {.repetition_penalty = 2,
                                    .presence_penalty = 0.5F,
                                    .frequency_penalty = 0.25F,
                                    .logit_bias = {{9, 1.0F}, {4, 3.0F}, {9, 2.0F}}}});
  rules.Observe(4);
  rules.Observe(5);
  EXPECT_THAT(rules.Choose(0, 5).adjustments, ElementsAre(FieldsAre(3, 2, 0), FieldsAre(4, 2, 2),
                                                          FieldsAre(5, 2, -0.75F), FieldsAre(9, 1, 3)));
}

TEST(HostMemory, TheTightestEnclosingCgroupDecides) {
  const TemporaryFolder root;
  root.Write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 100 kB\n");
  EXPECT_EQ(AvailableHostBytes(root.path()), 102'400);

  root.Write("proc/self/cgroup", "0::/pod/container\n");
  root.Write("sys/fs/cgroup/pod/container/memory.max", "max\n");
  root.Write("sys/fs/cgroup/pod/memory.max", "50000\n");
  root.Write("sys/fs/cgroup/pod/memory.current", "30000\n");
  root.Write("sys/fs/cgroup/pod/memory.stat", "anon 25000\ninactive_file 4000\nactive_file 1000\n");
  EXPECT_EQ(AvailableHostBytes(root.path()), 25'000);

  root.Write("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n");
  root.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
  root.Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n");
  EXPECT_EQ(AvailableHostBytes(root.path()), 7000);
}

}  // namespace
}  // namespace turnout
