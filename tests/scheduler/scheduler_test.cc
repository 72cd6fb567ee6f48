#include "scheduler/scheduler.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "scheduler/kv_budget.h"
#include "scheduler/placement.h"

namespace turnout {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;

SchedulerOptions Options(std::vector<KvKind> kinds = {{.window = 0, .pages = 64}}) {
  return {.page_tokens = 4,
          .kinds = std::move(kinds),
          .context_tokens = 128,
          .step_rows = 16,
          .step_samples = 8,
          .max_running = 8,
          .max_requests = 8};
}

SequenceRequest Request(uint64_t id, int first_token, int prompt, int output, std::string cache_key = "") {
  std::vector<int32_t> tokens(prompt);
  std::iota(tokens.begin(), tokens.end(), first_token);
  return {.id = id, .tokens = tokens, .max_length = prompt + output, .cache_key = std::move(cache_key)};
}

std::map<uint64_t, int> RowsOf(const StepPlan& plan) {
  std::map<uint64_t, int> rows;
  for (const PlannedSlice& slice : plan.slices) rows[slice.id] = slice.rows;
  return rows;
}

std::vector<Progress> Commit(Scheduler& scheduler, const StepPlan& plan) {
  return scheduler.Commit(plan, std::vector<int32_t>(16));
}

// Returns each request's cached tokens.
std::map<uint64_t, int> Drain(Scheduler& scheduler) {
  std::map<uint64_t, int> cached;
  while (scheduler.running() + scheduler.waiting() > 0) {
    for (const Progress& progress : Commit(scheduler, scheduler.Plan()))
      cached[progress.id] = progress.cached_tokens;
  }
  return cached;
}

int CachedTokens(Scheduler& scheduler, SequenceRequest request) {
  EXPECT_TRUE(scheduler.Add(std::move(request)).ok());
  return Drain(scheduler).begin()->second;
}

TEST(Scheduler, StreamsAdvanceInEveryStepOfAnothersPrefill) {
  Scheduler scheduler(Options());
  ASSERT_TRUE(scheduler.Add(Request(1, 0, 2, 50)).ok());
  Commit(scheduler, scheduler.Plan());
  ASSERT_TRUE(scheduler.Add(Request(2, 100, 40, 5)).ok());
  for (const int chunk : {15, 15, 10, 1}) {
    const StepPlan plan = scheduler.Plan();
    EXPECT_THAT(RowsOf(plan), ElementsAre(Pair(1, 1), Pair(2, chunk)));
    Commit(scheduler, plan);
  }
}

TEST(Scheduler, ASequenceThatNeedsItsLastTokenHoldsNobodyBack) {
  Scheduler scheduler(Options());
  SequenceRequest penalised = Request(1, 0, 3, 9);
  penalised.needs_last_token = true;
  ASSERT_TRUE(scheduler.Add(penalised).ok());
  ASSERT_TRUE(scheduler.Add(Request(2, 100, 3, 9)).ok());
  const StepPlan first = scheduler.Plan();
  const StepPlan ahead = scheduler.Plan();
  EXPECT_THAT(RowsOf(ahead), ElementsAre(Pair(2, 1)));
  EXPECT_EQ(ahead.slices[0].pending_sample, 1);
  Commit(scheduler, first);
  EXPECT_THAT(RowsOf(scheduler.Plan()), ElementsAre(Pair(1, 1), Pair(2, 1)));
}

TEST(Scheduler, ChoicesThatArriveTogetherComputeTheirPromptOnce) {
  Scheduler scheduler(Options());
  for (int id = 0; id < 3; ++id) ASSERT_TRUE(scheduler.Add(Request(id, 0, 42, 4)).ok());
  EXPECT_THAT(Drain(scheduler), ElementsAre(Pair(0, 0), Pair(1, 40), Pair(2, 40)));
}

TEST(Scheduler, CacheKeysShareNothing) {
  Scheduler scheduler(Options({{.window = 0, .pages = 64}, {.window = 6, .pages = 64}}));
  EXPECT_EQ(CachedTokens(scheduler, Request(1, 0, 20, 1, "x")), 0);
  EXPECT_EQ(CachedTokens(scheduler, Request(2, 0, 20, 1, "x")), 16);
  EXPECT_EQ(CachedTokens(scheduler, Request(3, 0, 20, 1, "y")), 0);
}

TEST(Scheduler, EvictionShortensThePrefixThatWasUsedLongestAgo) {
  Scheduler scheduler(Options({{.window = 0, .pages = 32}}));
  CachedTokens(scheduler, Request(1, 0, 64, 1));
  CachedTokens(scheduler, Request(2, 1000, 48, 1));
  CachedTokens(scheduler, Request(3, 2000, 32, 1));
  EXPECT_EQ(CachedTokens(scheduler, Request(4, 1000, 48, 1)), 44);
  EXPECT_EQ(CachedTokens(scheduler, Request(5, 0, 64, 1)), 44);
}

TEST(Scheduler, ALongSequenceLivesInAFewWindowPagesAndItsEndIsCached) {
  Scheduler scheduler(Options({{.window = 0, .pages = 64}, {.window = 6, .pages = WindowPages(6, 16, 4)}}));
  EXPECT_EQ(CachedTokens(scheduler, Request(1, 0, 120, 1)), 0);
  EXPECT_EQ(CachedTokens(scheduler, Request(2, 0, 122, 1)), 120);
  EXPECT_EQ(CachedTokens(scheduler, Request(3, 0, 60, 1)), 0);
}

TEST(Scheduler, EvictedPrefixesAreForgotten) {
  Scheduler scheduler(Options({{.window = 0, .pages = 32}}));
  for (int id = 0; id < 100; ++id) CachedTokens(scheduler, Request(id, id, 64, 1, std::to_string(id)));
  EXPECT_EQ(scheduler.pages().PrefixNodes(), 32 + 2);  // A node for each page, and the last two keys' roots.
}

KvDemand Demand(int64_t budget_bytes, int64_t kv_tokens = 0) {
  return {.kinds = {{.window = 128, .page_bytes = 1000}, {.window = 0, .page_bytes = 1000}},
          .page_tokens = 32,
          .context_tokens = 4096,
          .step_rows = 256,
          .max_running = 16,
          .budget_bytes = budget_bytes,
          .kv_tokens = kv_tokens};
}

TEST(KvBudget, MostOfTheBudgetGoesToLayersThatSeeEverything) {
  const KvLayout layout = *PlanKvLayout(Demand(9'000'000));
  EXPECT_EQ(layout.kinds[0].pages, 1000);
  EXPECT_EQ(layout.kinds[1].pages, 8000);
  EXPECT_EQ(layout.kv_tokens, 8000 * 32);
  EXPECT_EQ(layout.context_tokens, 4096);
}

TEST(KvBudget, TheContextShrinksToFit) {
  EXPECT_EQ(PlanKvLayout(Demand(20'500))->context_tokens, 320);
  EXPECT_EQ(PlanKvLayout(Demand(9'000'000, 256))->context_tokens, 256);
}

TEST(KvBudget, WhatCannotFitIsRefusedWithWhatCan) {
  EXPECT_THAT(PlanKvLayout(Demand(20'500, 1000)).status().message(), HasSubstr("hold 320"));
  EXPECT_FALSE(PlanKvLayout(Demand(-1)).ok());
}

TEST(Placement, EachLayerAndTheWholeAreSpreadEvenly) {
  const std::vector<std::vector<int64_t>> bytes(6, std::vector<int64_t>(8, 100));
  const Placement placement = PlaceExperts(bytes, 3);
  std::vector<size_t> totals(3);
  for (int worker = 0; worker < 3; ++worker) {
    for (const std::vector<int>& held : ExpertsOf(placement, worker)) {
      EXPECT_TRUE(held.size() == 2 || held.size() == 3);
      totals[worker] += held.size();
    }
  }
  EXPECT_THAT(totals, Each(16));
}

TEST(Placement, DenseLayersGoWhereFewestBytesAre) {
  EXPECT_EQ(PlaceExperts({{300}, {100}, {100}, {100}, {100}}, 2), (Placement{{0}, {1}, {1}, {1}, {0}}));
}

}  // namespace
}  // namespace turnout
