// Runs the scheduler under seeded arrivals and cancellations against a device whose KV slots hold a hash of
// the prefix that wrote them, so that any wrong, stale or prematurely shared page is seen.
#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "scheduler/scheduler.h"

namespace turnout {
namespace {

constexpr int kPage = 4;
constexpr int kVocab = 6;
constexpr int kContext = 48;

uint64_t Mix(uint64_t prefix, int32_t token) {
  return (prefix ^ (prefix >> 29)) * 0x9e3779b97f4a7c15 + token + 1;
}
int32_t NextToken(uint64_t prefix) { return static_cast<int32_t>((Mix(prefix, 0) >> 33) % kVocab); }

// A request, and all that it must come to however it is scheduled.
struct Story {
  SequenceRequest request;
  std::vector<int32_t> tokens;
  std::vector<uint64_t> prefixes;  // [position]
  Progress::End ending = Progress::End::kLength;
  int next_position = 0;  // Of the next score or token to be reported.
  int endings = 0;
};

Story Foretell(const SequenceRequest& request) {
  Story story{.request = request, .tokens = request.tokens};
  story.next_position = request.score ? 1 : static_cast<int>(request.tokens.size());
  uint64_t prefix = std::hash<std::string>()(request.cache_key);
  for (const int32_t token : request.tokens) story.prefixes.push_back(prefix = Mix(prefix, token));
  while (story.tokens.size() < request.max_length && story.ending == Progress::End::kLength) {
    story.tokens.push_back(NextToken(prefix));
    story.prefixes.push_back(prefix = Mix(prefix, story.tokens.back()));
    if (std::ranges::count(request.stop_tokens, story.tokens.back()) > 0)
      story.ending = Progress::End::kStopToken;
  }
  return story;
}

class Simulation {
 public:
  explicit Simulation(int seed) : random_(seed), options_(DrawOptions()), scheduler_(options_) {
    for (const KvKind& kind : options_.kinds) slots_.emplace_back(kind.pages * kPage);
  }

  void Run() {
    const size_t depth = Draw(1, 2);
    for (int step = 0; step < 60 || scheduler_.running() + scheduler_.waiting() > 0 || !in_flight_.empty();
         ++step) {
      ASSERT_LT(step, 10'000);
      while (step < 60 && Draw(0, 2) == 0) Arrive();
      if (!stories_.empty() && Draw(0, 15) == 0) CancelOne();
      StepPlan plan = scheduler_.Plan();
      const bool is_step = !plan.slices.empty();
      ASSERT_TRUE(is_step || !in_flight_.empty() || scheduler_.running() + scheduler_.waiting() == 0)
          << "stuck";
      if (is_step) {
        ASSERT_NO_FATAL_FAILURE(Execute(std::move(plan)));
      }
      if (in_flight_.size() == depth || (!is_step && !in_flight_.empty())) {
        ASSERT_NO_FATAL_FAILURE(Commit());
      }
    }
    for (const auto& [id, story] : stories_) ASSERT_EQ(story.endings, 1) << "request " << id;
    size_t pages = 0;
    for (int kind = 0; kind < options_.kinds.size(); ++kind) {
      ASSERT_EQ(scheduler_.pages().HeldPages(kind), 0);
      pages += options_.kinds[kind].pages;
    }
    ASSERT_LE(scheduler_.pages().PrefixNodes(), pages * (kContext / kPage + 1));
  }

  int64_t preemptions() const { return scheduler_.preemptions(); }
  int hits() const { return hits_; }

 private:
  int Draw(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

  SchedulerOptions DrawOptions() {
    SchedulerOptions options{.page_tokens = kPage, .context_tokens = kContext, .step_rows = Draw(1, 24)};
    options.step_samples = Draw(1, options.step_rows);
    options.max_running = Draw(1, options.step_samples);
    options.max_requests = Draw(4, 40);
    const int layers = Draw(0, 3);
    if (layers != 0)
      options.kinds.push_back({.window = 0, .pages = kContext / kPage + Draw(0, 3) * Draw(0, 9)});
    for (int i = 0; i < (layers == 0 ? 1 : layers - 1); ++i) {
      const int window = Draw(1, 14);
      options.kinds.push_back(
          {window, WindowPages(window, options.step_rows, kPage) + Draw(0, 3) * Draw(0, 9)});
    }
    return options;
  }

  void Arrive() {
    SequenceRequest request{.id = stories_.size(), .cache_key = Draw(0, 3) == 0 ? "x" : "y"};
    if (!stories_.empty() && Draw(0, 2) > 0) {
      request.tokens = stories_[Draw(0, static_cast<int>(stories_.size()) - 1)].tokens;
    }
    const size_t length = Draw(2, kContext - 1);
    while (request.tokens.size() < length) request.tokens.push_back(Draw(0, kVocab - 1));
    request.tokens.resize(length);
    request.score = Draw(0, 5) == 0;
    request.max_length = Draw(static_cast<int>(length) + (request.score ? 0 : 1), kContext);
    request.needs_last_token = Draw(0, 3) == 0;
    if (Draw(0, 2) == 0) request.stop_tokens = {0};
    const bool has_room = scheduler_.running() + scheduler_.waiting() < options_.max_requests;
    EXPECT_EQ(scheduler_.Add(request).ok(), has_room);
    if (has_room) stories_[request.id] = Foretell(request);
  }

  void CancelOne() {
    Story& story = stories_[Draw(0, static_cast<int>(stories_.size()) - 1)];
    const bool was_live = scheduler_.Cancel(story.request.id);
    EXPECT_EQ(was_live, story.endings == 0);
    story.endings += was_live ? 1 : 0;
  }

  uint64_t& Slot(const PlannedSlice& slice, int kind, int position) {
    return slots_[kind].at(slice.pages[kind].at(position / kPage) * kPage + position % kPage);
  }

  void CheckEarlierPositions(const StepPlan& plan) {
    for (const PlannedSlice& slice : plan.slices) {
      for (int kind = 0; kind < slots_.size(); ++kind) {
        const int window = options_.kinds[kind].window;
        const int first = window == 0 ? 0 : std::max(0, slice.first_position - window + 1);
        for (int position = first; position < slice.first_position; ++position) {
          ASSERT_EQ(Slot(slice, kind, position), stories_[slice.id].prefixes[position]);
        }
      }
    }
  }

  void Execute(StepPlan plan) {
    ASSERT_NO_FATAL_FAILURE(CheckEarlierPositions(plan));
    std::vector<int32_t> sampled;
    std::set<const uint64_t*> written;
    int rows = 0;
    for (const PlannedSlice& slice : plan.slices) {
      const Story& story = stories_[slice.id];
      const int end = slice.first_position + slice.rows;
      rows += slice.rows;
      ASSERT_FALSE(story.request.needs_last_token && slice.pending_sample >= 0);
      for (int position = slice.first_position; position < end; ++position) {
        const bool is_pending = position == end - 1 && slice.pending_sample >= 0;
        ASSERT_EQ(is_pending ? last_sampled_.at(slice.pending_sample) : slice.tokens[position],
                  story.tokens.at(position));
        for (int kind = 0; kind < slots_.size(); ++kind) {
          ASSERT_TRUE(written.insert(&Slot(slice, kind, position)).second);
          Slot(slice, kind, position) = story.prefixes[position];
        }
        if (position >= end - slice.samples) sampled.push_back(NextToken(story.prefixes[position]));
      }
    }
    ASSERT_NO_FATAL_FAILURE(CheckEarlierPositions(plan));
    ASSERT_LE(rows, options_.step_rows);
    ASSERT_LE(sampled.size(), options_.step_samples);
    ASSERT_LE(plan.slices.size(), options_.max_running);
    last_sampled_ = sampled;
    in_flight_.emplace_back(std::move(plan), std::move(sampled));
  }

  void Commit() {
    const auto& [plan, sampled] = in_flight_.front();
    for (const Progress& progress : scheduler_.Commit(plan, sampled)) {
      Story& story = stories_[progress.id];
      ASSERT_EQ(story.endings, 0);
      for (int i = 0; i < progress.scored + (progress.has_token ? 1 : 0); ++i) {
        ASSERT_EQ(i < progress.scored, story.next_position < story.request.tokens.size());
        ASSERT_EQ(sampled[progress.first_sample + i], NextToken(story.prefixes[story.next_position++ - 1]));
      }
      ASSERT_EQ(progress.position, story.next_position - 1);
      ASSERT_EQ(progress.end,
                story.next_position == story.tokens.size() ? story.ending : Progress::End::kNone);
      if (progress.end == Progress::End::kNone) continue;
      ++story.endings;
      hits_ += progress.cached_tokens > 0 ? 1 : 0;
    }
    in_flight_.pop_front();
  }

  std::mt19937 random_;
  SchedulerOptions options_;
  Scheduler scheduler_;
  std::map<uint64_t, Story> stories_;
  std::vector<std::vector<uint64_t>> slots_;  // [kind][page * kPage + offset]
  std::deque<std::pair<StepPlan, std::vector<int32_t>>> in_flight_;
  std::vector<int32_t> last_sampled_;
  int hits_ = 0;
};

TEST(SchedulerSimulation, PagesAreConservedAndEveryRequestEndsOnce) {
  int64_t preemptions = 0;
  int hits = 0;
  for (int seed = 0; seed < 400; ++seed) {
    Simulation simulation(seed);
    ASSERT_NO_FATAL_FAILURE(simulation.Run()) << "seed " << seed;
    preemptions += simulation.preemptions();
    hits += simulation.hits();
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(hits, 100);
}

}  // namespace
}  // namespace turnout
