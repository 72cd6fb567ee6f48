#include "model/model.h"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <random>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/reference/reference_backend.h"
#include "model/config.h"
#include "model/weight_source.h"
#include "tests/model/sequence_runner.h"

namespace turnout {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Runs each expert on whichever of several partial models holds it, and counts the picks.
class SplitExperts final : public Experts {
 public:
  explicit SplitExperts(std::vector<const Model*> parts) : parts_(std::move(parts)) {
    for (const LayerSpec& layer : parts_[0]->spec().layers) picks.emplace_back(layer.ffn.experts);
  }

  bool IsLocal() const override { return false; }

  absl::StatusOr<std::unique_ptr<Ticket>> Dispatch(Workspace& workspace, int layer) override {
    Backend& backend = parts_[0]->backend();
    RoutedRows routed;
    RETURN_IF_ERROR(backend.ExportRouted(workspace, routed));
    for (const int expert : routed.picks) ++picks[layer][expert];
    outputs_.resize(routed.rows.size() * routed.top_k);
    const size_t row_bytes = outputs_.size() / routed.picks.size();
    for (const Model* part : parts_) {
      RoutedRows own = routed;
      for (int32_t& pick : own.picks) pick = part->ExpertSlots(layer)[pick];
      ASSIGN_OR_RETURN(const auto remote, backend.CreateWorkspace(part->WorkspaceShapeFor({.rows = 64})));
      RETURN_IF_ERROR(backend.ImportRouted(*remote, own));
      backend.RunExperts(*remote, part->ops().layers[layer].experts);
      std::vector<std::byte> outputs(outputs_.size());
      RETURN_IF_ERROR(backend.ExportOutputs(*remote, outputs));
      for (size_t i = 0; i < own.picks.size(); ++i) {
        if (own.picks[i] >= 0) std::memcpy(&outputs_[i * row_bytes], &outputs[i * row_bytes], row_bytes);
      }
    }
    return nullptr;
  }

  absl::Status Combine(Workspace& workspace, std::unique_ptr<Ticket>) override {
    return parts_[0]->backend().ImportOutputs(workspace, outputs_);
  }

  std::vector<std::vector<int>> picks;  // [layer][expert]

 private:
  std::vector<const Model*> parts_;
  std::vector<std::byte> outputs_;
};

class ModelTest : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void Write(std::string_view name, std::string_view text) { std::ofstream(folder_ / name) << text; }

  void WriteConfig(std::string_view settings) {
    Write("config.json", absl::StrCat(R"({"vocab_size": 4000, "hidden_size": 128, "intermediate_size": 32,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "num_local_experts": 8, )",
                                      settings, "}"));
  }

  std::unique_ptr<Model> Load(ModelOptions options) {
    options.context = 512;
    options.synthetic_weights = true;
    return Model::Load(folder_, options, *backend_).value();
  }

  static std::vector<int32_t> RandomTokens(int count) {
    std::mt19937 random(0);
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) token = static_cast<int32_t>(random() % 4000);
    return tokens;
  }

  const std::filesystem::path folder_ = absl::StrCat(::testing::TempDir(), "turnout-model-", getpid());
  const std::unique_ptr<Backend> backend_ = MakeReferenceBackend();
};

TEST_F(ModelTest, PartsGiveTheBitsAndBytesOfTheWhole) {
  WriteConfig(
      R"("model_type": "gpt_oss", "num_hidden_layers": 2, "quantization_config": {"quant_method": "mxfp4"})");
  const auto whole = Load({});
  const auto attention = Load({.experts = ExpertSet{}});
  const auto first = Load({.attention_side = false, .experts = ExpertSet{{0, 2, 5}, {}}});
  const auto second =
      Load({.attention_side = false, .experts = ExpertSet{{1, 3, 4, 6, 7}, {0, 1, 2, 3, 4, 5, 6, 7}}});
  EXPECT_EQ(attention->ops().layers[0].experts.down, nullptr);
  EXPECT_EQ(first->ops().embed.table, nullptr);

  LocalExperts local(*whole);
  SplitExperts split({first.get(), second.get()});
  const std::vector<int32_t> tokens = RandomTokens(50);
  EXPECT_TRUE(SequenceLogits(*whole, local, tokens).value() ==
              SequenceLogits(*attention, split, tokens).value());
  const auto bytes = [](const auto& model) { return WeightBytes(model->spec(), model->options()); };
  EXPECT_EQ(bytes(whole), bytes(attention) + bytes(first) + bytes(second));
}

TEST_F(ModelTest, SyntheticWeightsSpreadRoutingThroughADeepModel) {
  for (const std::string_view family :
       {R"("model_type": "qwen3_moe", "moe_intermediate_size": 32)", R"("model_type": "gpt_oss")",
        R"("model_type": "granitemoe", "embedding_multiplier": 12, "residual_multiplier": 0.22)"}) {
    WriteConfig(absl::StrCat(family, R"(, "num_hidden_layers": 48, "num_experts_per_tok": 2)"));
    const auto model = Load({.sampled_tokens = 1});
    SplitExperts experts({model.get()});
    constexpr int kTokens = 160;
    ASSERT_TRUE(SequenceLogits(*model, experts, RandomTokens(kTokens)).ok());
    for (const std::vector<int>& picks : experts.picks) {
      EXPECT_LT(std::ranges::max(picks), 2 * (kTokens * 2 / 8)) << family;
    }
  }
}

TEST_F(ModelTest, RefusesExpertsThatTheModelLacks) {
  WriteConfig(R"("model_type": "mixtral", "num_hidden_layers": 1)");
  for (const ExpertSet& experts : {ExpertSet{{8}}, ExpertSet{{-1}}, ExpertSet{{3, 3}}, ExpertSet{{}, {0}}}) {
    EXPECT_THAT(
        Model::Load(folder_, {.synthetic_weights = true, .experts = experts}, *backend_).status().message(),
        HasSubstr("not in the model"));
  }
}

TEST_F(ModelTest, WantsOnlyTheTensorsOfThePartsHeld) {
  WriteConfig(R"("model_type": "mixtral", "num_hidden_layers": 1)");
  const ModelSpec spec = ReadModelSpec(folder_).value();
  const WeightSource source = WeightSource::Open(folder_, spec, /*synthetic=*/true).value();
  std::string entries;
  for (const TensorRef* ref : source.Held(spec, {})) {
    absl::StrAppend(&entries, entries.empty() ? "\"" : ",\"", ref->name, R"(": "absent.safetensors")");
  }
  Write(kSafetensorsIndex, absl::StrCat(R"({"weight_map": {)", entries, "}}"));
  const auto wants = WantedTensors(folder_, {.attention_side = false, .experts = ExpertSet{{3}}}).value();
  EXPECT_TRUE(wants("model.layers.0.block_sparse_moe.experts.3.w2.weight"));
  EXPECT_FALSE(wants("model.layers.0.block_sparse_moe.experts.4.w2.weight"));
  EXPECT_FALSE(wants("lm_head.weight"));
}

TEST_F(ModelTest, GenerationConfigJoinsTheEndTokensOfBothFiles) {
  WriteConfig(R"("eos_token_id": 9)");
  EXPECT_THAT(ReadGenerationConfig(folder_)->eos_tokens, ElementsAre(9));
  Write("generation_config.json", R"({"eos_token_id": [7, 2, 9], "temperature": 0.5, "top_k": null})");
  const GenerationConfig config = ReadGenerationConfig(folder_).value();
  EXPECT_THAT(config.eos_tokens, ElementsAre(2, 7, 9));
  EXPECT_EQ(config.temperature, 0.5F);
  EXPECT_EQ(config.top_k, std::nullopt);
  Write("generation_config.json", R"({"top_p": 7})");
  EXPECT_THAT(ReadGenerationConfig(folder_).status().message(),
              HasSubstr("generation_config.json: top_p is 7"));
}

TEST(ShapesTest, HaveThePublishedParameterCounts) {
  const std::pair<std::string_view, double> billions[] = {
      {"granite-1b", 1.33}, {"qwen3-30b", 30.5}, {"gpt-oss-20b", 20.9}};
  for (const auto& [name, expected] : billions) {
    ModelSpec spec = ReadModelSpec(std::filesystem::path(TURNOUT_SHAPES) / name).value();
    for (LayerSpec& layer : spec.layers) layer.ffn.mxfp4 = false;
    EXPECT_NEAR(WeightBytes(spec, {}) / 2e9, expected, expected * 0.005) << name;
  }
}

}  // namespace
}  // namespace turnout
