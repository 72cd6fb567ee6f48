#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <future>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/reference/reference_backend.h"
#include "server/cluster/expert_runner.h"
#include "server/cluster/remote_experts.h"
#include "server/cluster/worker_rpc.h"
#include "tests/model/sequence_runner.h"
#include "tests/server/engine/test_layout.h"

namespace turnout {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Not;

class WorkerProcesses : public testing::Test {
 protected:
  WorkerProcesses() {
    options_.expert_workers = 2;
    options_.worker_command = {REFERENCE_WORKER};
    options_.model.context = kLongContext;
    options_.engine.kv_tokens = kLongContext;
  }

  // Starts a stream that will not end by itself for hours, and signals a worker in the middle of it.
  static Transcript Interrupt(TestLayout& layout, int worker, int signal) {
    const uint64_t id = layout.Submit(RandomRequest(1, 5, kLongContext));
    layout.AwaitFirstToken(id);
    kill(static_cast<pid_t>(layout.backend().Workers()[worker].pid), signal);
    return layout.Await(id);
  }

  static constexpr int kLongContext = 100'000;

  TinyModel model_;
  LayoutOptions options_ = model_.Options();
};

TEST_F(WorkerProcesses, EachHoldsItsOwnExpertsAndNoneOutlivesTheLayout) {
  const Transcript expected = TestLayout(model_.Options()).Run(RandomRequest(1, 40, 8));
  options_.secret = "open sesame";
  std::vector<WorkerInfo> workers;
  {
    TestLayout layout(options_);
    EXPECT_EQ(layout.Run(RandomRequest(1, 40, 8)).output, expected.output);
    workers = layout.backend().Workers();
    for (const WorkerInfo& worker : workers) {
      std::ifstream arguments(absl::StrCat("/proc/", worker.pid, "/cmdline"));
      EXPECT_THAT(std::string(std::istreambuf_iterator<char>(arguments), {}),
                  AllOf(HasSubstr(worker.role), Not(HasSubstr("sesame"))));
    }
    const uint64_t cancelled = layout.Submit(RandomRequest(1, 5, kLongContext));
    layout.backend().Cancel(cancelled);
    EXPECT_TRUE(absl::IsCancelled(layout.Await(cancelled).error));
    layout.AwaitFirstToken(layout.Submit(RandomRequest(1, 5, kLongContext)));
  }
  EXPECT_THAT(workers, ElementsAre(Field(&WorkerInfo::experts, 0), Field(&WorkerInfo::experts, 8),
                                   Field(&WorkerInfo::experts, 8)));
  for (const WorkerInfo& worker : workers)
    EXPECT_FALSE(std::filesystem::exists(absl::StrCat("/proc/", worker.pid)));
}

TEST_F(WorkerProcesses, TheyDieWithAKilledCoordinator) {
  ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
  const std::string command = absl::StrCat("exec '", REFERENCE_WORKER, "' '", options_.folder.string(), "'");
  // NOLINTNEXTLINE(bugprone-command-processor): both paths are the test's own.
  FILE* output = popen(command.c_str(), "r");
  std::vector<pid_t> pids;
  for (char line[32]; fgets(line, sizeof(line), output) != nullptr;) pids.push_back(std::stoi(line));
  pclose(output);
  EXPECT_EQ(pids.size(), 3);
  for (const pid_t pid : pids) {
    int ending = 0;
    ASSERT_EQ(waitpid(pid, &ending, 0), pid);
    EXPECT_TRUE(WIFSIGNALED(ending));
  }
}

TEST_F(WorkerProcesses, ADeadWorkerFailsRequestsAndReadiness) {
  for (const int worker : {0, 2}) {
    TestLayout layout(options_);
    EXPECT_TRUE(absl::IsUnavailable(Interrupt(layout, worker, SIGKILL).error));
    EXPECT_TRUE(absl::IsUnavailable(layout.backend().Readiness()));
    EXPECT_TRUE(absl::IsUnavailable(layout.Run(RandomRequest(1, 5, 1)).error));
    while (layout.backend().Workers()[worker].state != "dead") absl::SleepFor(absl::Milliseconds(10));
  }
}

TEST_F(WorkerProcesses, AFrozenWorkerFailsRequestsUntilItThaws) {
  TestLayout layout(options_);
  const Transcript before = layout.Run(RandomRequest(2, 5, 8));
  const absl::Status error = Interrupt(layout, 1, SIGSTOP).error;
  EXPECT_TRUE(absl::IsUnavailable(error));
  EXPECT_THAT(error.message(), HasSubstr("expert-0"));
  EXPECT_EQ(layout.backend().Readiness(), error);
  EXPECT_EQ(layout.Run(RandomRequest(2, 5, 8)).error, error);
  EXPECT_THAT(layout.backend().Workers(),
              ElementsAre(Field(&WorkerInfo::state, "ready"), Field(&WorkerInfo::state, "unresponsive"),
                          Field(&WorkerInfo::state, "ready")));

  kill(static_cast<pid_t>(layout.backend().Workers()[1].pid), SIGCONT);
  while (!layout.backend().Readiness().ok()) absl::SleepFor(absl::Milliseconds(10));
  EXPECT_EQ(layout.Run(RandomRequest(2, 5, 8)).output, before.output);
}

TEST_F(WorkerProcesses, AFailedStartNamesItsCause) {
  const auto failure = [](const LayoutOptions& options) {
    return std::string(StartLayout(options, MakeReference).status().message());
  };
  LayoutOptions options = options_;
  options.model.synthetic_weights = false;
  EXPECT_THAT(failure(options), HasSubstr("safetensors"));
  options = options_;
  options.worker_command = {options.folder / "absent"};
  EXPECT_THAT(failure(options), HasSubstr("absent"));
  options = options_;
  options.expert_workers = 17;
  EXPECT_THAT(failure(options), HasSubstr("16 experts"));
  options = options_;
  options.listen = "0.0.0.0:0";
  EXPECT_THAT(failure(options), HasSubstr(kClusterSecretVariable));
  const auto occupant = ListenForRows("127.0.0.1:0", "", nullptr);
  options.listen = (*occupant)->address();
  EXPECT_THAT(failure(options), HasSubstr("cannot listen"));
}

TEST(Joining, AWorkerNeedsTheSecretAndAVacancy) {
  const TinyModel model;
  LayoutOptions options = model.Options();
  options.expert_workers = 1;
  options.listen = FreeLoopbackAddress();
  options.secret = "right";
  const auto join = [&](const std::string& role, const std::string& secret) {
    return RunWorker({.join = options.listen, .role = role, .secret = secret}, MakeReference);
  };
  auto expert = std::async(std::launch::async, join, "expert", "right");
  auto attention = std::async(std::launch::async, join, "attention", "right");
  auto layout = StartLayout(options, MakeReference);
  ASSERT_EQ(layout.status(), absl::OkStatus());

  EXPECT_TRUE(absl::IsUnauthenticated(join("expert", "wrong")));
  EXPECT_TRUE(absl::IsUnauthenticated(join("expert", "")));
  EXPECT_THAT(join("expert", "right").message(), HasSubstr("no more expert workers"));
  const auto link = ConnectToExperts((*layout)->Workers()[1].address, "wrong");
  EXPECT_THAT((*link)->Receive().status().message(), HasSubstr("secret"));
  EXPECT_EQ((*layout)->Readiness(), absl::OkStatus());

  layout->reset();
  EXPECT_EQ(expert.get(), absl::OkStatus());
  EXPECT_EQ(attention.get(), absl::OkStatus());
}

TEST(Joining, AnAddressWithoutAPortIsRefusedRatherThanAwaited) {
  EXPECT_THAT(RunWorker({.join = "localhost"}, MakeReference).message(), HasSubstr("HOST:PORT"));
}

TEST(Joining, OnlyLoopbackCountsAsLoopback) {
  for (const char* address : {"127.0.0.1:1", "127.8.9.1:1", "localhost:1", "[::1]:1"}) {
    EXPECT_TRUE(IsLoopback(address)) << address;
  }
  for (const char* address : {"0.0.0.0:1", "[::]:1", ":1", "127.0.0.1.example:1"}) {
    EXPECT_FALSE(IsLoopback(address)) << address;
  }
}

TEST(GrpcExpertLink, CarriesEmptyAndLargeBatches) {
  const auto port =
      ListenForRows("127.0.0.1:0", "", [](const ExpertBatch& batch) { return batch.rows + batch.rows; });
  const auto link = ConnectToExperts((*port)->address(), "");
  for (const size_t bytes : {0, 6 << 20}) {
    ASSERT_EQ((*link)->Send({.rows = std::string(bytes, 'x')}), absl::OkStatus());
    EXPECT_TRUE(*(*link)->Receive() == std::string(2 * bytes, 'x'));
  }
}

// An expert worker without a transport, which notes each call.
class DirectLink final : public ExpertLink {
 public:
  DirectLink(const LayoutOptions& whole, ExpertSet experts, std::string& calls) : calls_(calls) {
    ModelOptions part = whole.model;
    part.attention_side = false;
    part.experts = std::move(experts);
    model_ = *Model::Load(whole.folder, part, *backend_);
    runner_ = *ExpertRunner::Create(*model_);
  }

  absl::Status Send(ExpertBatch batch) override {
    calls_ += 's';
    rows_ += batch.rows.size() / RowBytes(*model_);
    reply_ = runner_->Run(batch);
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Receive() override {
    calls_ += 'r';
    return reply_;
  }
  void Abort() override {}

  size_t rows() const { return rows_; }
  const Model& model() const { return *model_; }
  ExpertRunner& runner() { return *runner_; }

 private:
  std::string& calls_;
  std::unique_ptr<Backend> backend_ = MakeReferenceBackend();
  std::unique_ptr<Model> model_;
  std::unique_ptr<ExpertRunner> runner_;
  absl::StatusOr<std::string> reply_;
  size_t rows_ = 0;
};

TEST(RemoteExperts, ARowTravelsOnceAndAllWorkersStartBeforeAnyIsAwaited) {
  const TinyModel tiny;
  const LayoutOptions options = tiny.Options();
  const std::unique_ptr<Backend> backend = MakeReferenceBackend();
  const std::unique_ptr<Model> model = *Model::Load(options.folder, options.model, *backend);
  const std::vector<int32_t> tokens = RandomRequest(1, 40, 0).prompt;
  LocalExperts local(*model);
  const std::vector<float> expected = *SequenceLogits(*model, local, tokens);

  const auto run = [&](const Placement& placement) {
    std::string calls;
    DirectLink first(options, ExpertsOf(placement, 0), calls);
    DirectLink second(options, ExpertsOf(placement, 1), calls);
    RemoteExperts remote(*model, placement, {&first, &second});
    EXPECT_TRUE(*SequenceLogits(*model, remote, tokens) == expected);
    return std::pair(calls, first.rows());
  };
  EXPECT_EQ(run(Placement(2, {0, 1, 0, 1, 0, 1, 0, 1})).first, "ssrrssrr");
  EXPECT_THAT(run(Placement(2, std::vector(8, 0))), testing::Pair("srsr", 2 * tokens.size()));
}

TEST(ExpertRunner, TakesMoreRowsThanAStepAndRefusesWhatItCannotRun) {
  const TinyModel tiny;
  std::string calls;
  DirectLink link(tiny.Options(), {{2}, {}}, calls);
  const std::string row(RowBytes(link.model()), '\x3c');
  const std::string output = *link.runner().Run({.picks = {-1, 2, -1}, .rows = row});
  ASSERT_EQ(output.size(), row.size());

  ExpertBatch many;
  std::string expected;
  for (int i = 0; i <= link.model().backend().Info().step_rows; ++i) {
    many.picks.insert(many.picks.end(), {2, -1, -1});
    many.rows += row;
    expected += output;
  }
  EXPECT_TRUE(*link.runner().Run(many) == expected);
  EXPECT_EQ(*link.runner().Run({.layer = 1}), "");

  for (const ExpertBatch& bad : {ExpertBatch{0, {3, -1, -1}, row}, ExpertBatch{0, {8, -1, -1}, row},
                                 ExpertBatch{2, {2, -1, -1}, row}, ExpertBatch{0, {2, -1, -1}, row + row}}) {
    EXPECT_TRUE(absl::IsInvalidArgument(link.runner().Run(bad).status()));
  }
}

}  // namespace
}  // namespace turnout
