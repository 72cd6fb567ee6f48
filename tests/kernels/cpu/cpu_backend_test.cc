#include "kernels/cpu/cpu_backend.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <memory>
#include <vector>

#include "gmock/gmock.h"
#include "model/forward.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/cpu/targets.h"
#include "tools/check/test_layer.h"

namespace turnout::cpu {
namespace {

using ::testing::HasSubstr;

std::vector<CheckCase> Cases() {
  std::vector<CheckCase> cases = CheckCases(CheckSize::kSmall);
  cases.push_back({.name = "odd_sizes",
                   .weights = WeightFormat::kInt4,
                   .kv = KvFormat::kInt8,
                   .hidden = 47,
                   .heads = {3, 3, 10},
                   .rotary_dim = 6,
                   .window = 7,
                   .biases = true,
                   .experts = 3,
                   .width = 49,
                   .vocab = 65});
  cases.push_back({.name = "largest_head", .kv = KvFormat::kInt8, .heads = {2, 1, 512}, .lengths = {40}});
  return cases;
}

// The logits after each sequence of the case, all computed in one step.
std::vector<float> Logits(int threads, const CheckCase& tested) {
  const auto backend = MakeCpuBackend(threads).value();
  const auto layer = TestLayer::Create(*backend, tested).value();
  Batch batch;
  for (int sequence = 0; sequence < tested.lengths.size(); ++sequence) {
    layer->AddSlice(batch, sequence, 0, tested.lengths[sequence]);
    batch.samples.push_back({.row = static_cast<int>(batch.tokens.size()) - 1});
  }
  EXPECT_TRUE(layer->Step(batch).ok());
  return layer->ReadLogits().value();
}

int64_t ResidentBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

using CpuBackendTest = TargetTest;
TURNOUT_TEST_EACH_TARGET(CpuBackendTest);

TEST_P(CpuBackendTest, Conforms) {
  const auto backend = MakeCpuBackend(2).value();
  ASSERT_THAT(backend->Info().numerics_class, HasSubstr(hwy::TargetName(GetParam())));
  for (const CheckCase& tested : Cases()) ExpectConforms(*backend, tested);
}

TEST_P(CpuBackendTest, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const CheckCase& tested : Cases()) {
    const std::vector<float> alone = Logits(1, tested);
    ASSERT_FALSE(alone.empty());
    for (const int threads : {2, 3, 13})
      EXPECT_TRUE(Logits(threads, tested) == alone) << tested.name << " " << threads;
  }
}

TEST(LastLayerTest, DroppingUnsampledRowsChangesNoLogit) {
  constexpr int kVocab = 50;
  const auto folder = std::filesystem::path(testing::TempDir()) / ("last_layer_" + std::to_string(getpid()));
  std::filesystem::create_directory(folder);
  std::ofstream(folder / "config.json") << R"({"model_type": "mixtral", "vocab_size": 50, "hidden_size": 48,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4,
      "num_experts_per_tok": 2, "intermediate_size": 40, "max_position_embeddings": 32})";
  const auto backend = MakeCpuBackend(2).value();
  const auto model = Model::Load(folder, {.synthetic_weights = true}, *backend).value();
  std::filesystem::remove_all(folder);
  const KvCaches caches = model->CreateKvCaches(std::vector{3}).value();
  LocalExperts experts(*model);
  const auto pass = ForwardPass::Create(*model, caches, experts, {12, 3, 12}).value();
  const auto logits = [&](const std::vector<int>& sampled_rows) {
    Batch batch{.tokens = {3, 1, 4, 15, 9, 2, 6, 5, 35, 8, 7, 32},
                .sequences = {{0, 5, 0, {{0}}}, {5, 3, 0, {{1}}}, {8, 4, 0, {{2}}}}};
    for (const int row : sampled_rows) batch.samples.push_back({.row = row});
    EXPECT_TRUE(pass->Run(batch).ok() && pass->Finish().ok());
    return pass->ReadLogits().value();
  };

  const std::vector<float> all = logits({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  for (const std::vector<int>& rows : {std::vector{4, 7, 11}, {11, 2}, {6, 6}, {}}) {
    std::vector<float> expected;
    for (const int row : rows)
      expected.insert(expected.end(), &all[row * kVocab], all.data() + (row + 1) * kVocab);
    EXPECT_EQ(logits(rows), expected);
  }
}

TEST(CpuLimitsTest, AnUnusedCacheTakesNoMemory) {
  const auto backend = MakeCpuBackend(1).value();
  const KvShape shape{KvFormat::kBf16, 8, 128};
  const int64_t before = ResidentBytes();
  const auto cache = backend->CreateKvCache(shape, (1 << 30) / backend->KvPageBytes(shape));
  ASSERT_TRUE(cache.ok());
  EXPECT_LT(ResidentBytes() - before, 16 << 20);
}

TEST(CpuLimitsTest, NamesWhatItRefuses) {
  EXPECT_THAT(MakeCpuBackend(-1).status().message(), HasSubstr("threads"));
  const auto backend = MakeCpuBackend(1).value();
  EXPECT_THAT(backend->CreateKvCache({KvFormat::kInt8, 1, 514}, 1).status().message(), HasSubstr("not 514"));
}

TEST(CpuLimitsTest, BadRowsFromAnotherWorkerFailOnlyTheirOwnCall) {
  const auto backend = MakeCpuBackend(2).value();
  const CheckCase tested;
  const auto layer = TestLayer::Create(*backend, tested).value();
  const std::vector<std::byte> row = layer->Encode(std::vector<float>(tested.hidden, 1));
  const auto error = [&](const RoutedRows& routed) { return layer->RunExperts(routed).status().ToString(); };
  EXPECT_THAT(error({2, {0, 8}, row}), HasSubstr("picks expert 8"));
  EXPECT_THAT(error({2, {0, -2}, row}), HasSubstr("picks expert -2"));
  EXPECT_THAT(error({3, {0, 1, 2}, row}), HasSubstr("do not fit"));
  EXPECT_THAT(error({2, {0, 1, 2, 3}, row}), HasSubstr("are not 2 bf16 rows"));
  EXPECT_EQ(error({2, {-1, -1}, row}), "OK");
  EXPECT_EQ(error({2, {7, 0}, row}), "OK");
}

}  // namespace
}  // namespace turnout::cpu
