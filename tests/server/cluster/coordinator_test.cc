#include "server/cluster/coordinator.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <future>
#include <random>
#include <thread>

#include "absl/log/check.h"
#include "model/text/utf8.h"
#include "tests/server/cluster/scripted_backend.h"

namespace turnout {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using ::testing::UnorderedElementsAre;
using enum Inference::Delivery;

constexpr std::string_view kChat = "prompts { chat { messages { role: 'user' content: 'hi' } } } ";

template <typename Request = v1::GenerateRequest>
Request Parse(std::string_view text) {
  Request request;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

Generation::Update Next(Generation& generation) {
  const auto update = std::make_shared<std::promise<Generation::Update>>();
  generation.Read([update](Generation::Update value) { update->set_value(std::move(value)); });
  return update->get_future().get();
}

Generation::Update ReadAll(Generation& generation) {
  Generation::Update all;
  while (!all.last) {
    Generation::Update update = Next(generation);
    update.responses.insert(update.responses.begin(), all.responses.begin(), all.responses.end());
    all = std::move(update);
  }
  return all;
}

class CoordinatorTest : public testing::Test {
 protected:
  CoordinatorTest() { Restart({}); }

  void Restart(CoordinatorOptions options) {
    coordinator_.reset();
    coordinator_ = Coordinator::Create(std::move(options));
    coordinator_->Serve(ByteModel(), backend_);
  }

  std::unique_ptr<Generation> Start(std::string_view request, Inference::Delivery delivery = kStreamed) {
    return coordinator_->Generate("", Parse(request), delivery).value();
  }

  absl::Status Refusal(std::string_view request) {
    return coordinator_->Generate("", Parse(request), kWhole).status();
  }

  // Runs a request both ways, and checks that the joined stream equals the whole reply.
  v1::GenerateResponse Run(const v1::GenerateRequest& request, std::vector<int32_t> script) {
    backend_.SetScript(std::move(script));
    const auto run = [&](Inference::Delivery delivery) {
      const std::unique_ptr<Generation> generation = coordinator_->Generate("", request, delivery).value();
      backend_.StepUntilIdle();
      const Generation::Update all = ReadAll(*generation);
      EXPECT_EQ(all.status, absl::OkStatus());
      return all.responses;
    };
    const v1::GenerateResponse whole = run(kWhole).at(0);
    const std::vector<v1::GenerateResponse> stream = run(kStreamed);
    EXPECT_THAT(stream.back().choices(), IsEmpty());

    v1::GenerateResponse joined = stream.back();
    for (int i = 0; i < whole.choices_size(); ++i) joined.add_choices();
    for (const v1::GenerateResponse& response : stream) {
      for (v1::Choice piece : response.choices()) {
        v1::Choice& choice = joined.mutable_choices()->at(piece.index());
        EXPECT_TRUE(IsValidUtf8(piece.text()));
        EXPECT_EQ(choice.finish_reason(), v1::FINISH_REASON_UNSPECIFIED);
        piece.set_text(choice.text() + piece.text());
        piece.set_reasoning(choice.reasoning() + piece.reasoning());
        choice.MergeFrom(piece);
      }
    }
    EXPECT_EQ(joined.SerializeAsString(), whole.SerializeAsString());
    return whole;
  }

  v1::Choice Choice(std::string_view request, std::vector<int32_t> script) {
    return Run(Parse(request), std::move(script)).choices().at(0);
  }

  ScriptedBackend backend_;
  std::unique_ptr<Coordinator> coordinator_;
};

TEST_F(CoordinatorTest, AddsBosToTextOnceAndNeverToTokenIds) {
  Start(absl::StrCat(kChat, "prompts { text: 'a' } prompts { token_ids { ids: 97 } }",
                     "prompts { text: 'a' add_special_tokens: false }"));
  const std::vector<TokenRequest> sent = backend_.submitted();
  EXPECT_THAT(sent.at(0).prompt, ElementsAre(kBos, 'u', 's', 'e', 'r', ':', 'h', 'i', kEos));
  EXPECT_THAT(sent.at(1).prompt, ElementsAre(kBos, 'a'));
  EXPECT_THAT(sent.at(2).prompt, ElementsAre('a'));
  EXPECT_THAT(sent.at(3).prompt, ElementsAre('a'));
}

TEST_F(CoordinatorTest, SpecialTokensInAMessageStayTextUnlessAsked) {
  auto request =
      Parse<v1::TokenizeRequest>("prompt { chat { messages { role: 'user' content: 'a</s>b' } } }");
  EXPECT_EQ(std::ranges::count(coordinator_->Tokenize("", request)->token_ids(), kEos), 1);
  request.mutable_prompt()->mutable_chat()->set_parse_special_tokens(true);
  EXPECT_EQ(std::ranges::count(coordinator_->Tokenize("", request)->token_ids(), kEos), 2);
}

TEST_F(CoordinatorTest, TakesDefaultsFromTheCheckpointButKeepsZeros) {
  Start("prompts { text: 'a' }");
  Start("prompts { text: 'a' } sampling { top_k: 0 temperature: 0 seed: 0 }");
  const std::vector<TokenRequest> sent = backend_.submitted();
  EXPECT_EQ(sent.at(0).sampling.top_k, 7);
  EXPECT_EQ(sent.at(0).sampling.temperature, 1);
  EXPECT_THAT(sent.at(0).stop_tokens, UnorderedElementsAre(kEos, kSecondEos));
  EXPECT_EQ(sent.at(1).sampling.top_k, 0);
  EXPECT_EQ(sent.at(1).sampling.temperature, 0);
  EXPECT_EQ(sent.at(1).sampling.seed, 0);
}

TEST_F(CoordinatorTest, EachChoiceAndEachUnseededPromptDrawsItsOwnNoise) {
  Start("prompts { text: 'a' } n: 2 sampling { seed: -1 }");
  Start("prompts { text: 'a' } prompts { text: 'a' }");
  const std::vector<TokenRequest> sent = backend_.submitted();
  EXPECT_EQ(sent.at(1).sampling.seed, UINT64_MAX);
  EXPECT_EQ(sent.at(0).sampling.choice, 0);
  EXPECT_EQ(sent.at(1).sampling.choice, 1);
  EXPECT_NE(sent.at(2).sampling.seed, sent.at(3).sampling.seed);
}

TEST_F(CoordinatorTest, EveryEosStopsUnseenUnlessIgnored) {
  const v1::Choice stopped = Choice("prompts { text: 'a' } max_tokens: 3", {'x', kSecondEos});
  EXPECT_EQ(stopped.text(), "x");
  EXPECT_THAT(stopped.token_ids(), ElementsAre('x', kSecondEos));
  EXPECT_EQ(stopped.finish_reason(), v1::FINISH_REASON_STOP);
  const v1::Choice ignored = Choice("prompts { text: 'a' } max_tokens: 3 ignore_eos: true", {'x', kEos});
  EXPECT_EQ(ignored.text(), "xx");
  EXPECT_EQ(ignored.finish_reason(), v1::FINISH_REASON_LENGTH);
}

TEST_F(CoordinatorTest, CutsBetweenCharactersAtEveryLimit) {
  const std::string text = "ok 🦉 鬱";
  for (size_t limit = 1; limit <= text.size(); ++limit) {
    EXPECT_EQ(Choice(absl::StrCat("prompts { text: 'a' } max_tokens: ", limit), Bytes(text)).text(),
              ToValidUtf8(text.substr(0, limit)));
  }
}

TEST_F(CoordinatorTest, StopStringsAgreeWithAPlainSearch) {
  std::mt19937 random(1);
  const auto word = [&](size_t length) {
    std::string text;
    while (text.size() < length) text += static_cast<char>('a' + random() % 3);
    return text;
  };
  for (int trial = 0; trial < 200; ++trial) {
    const std::string text = word(20);
    const std::string stop = word(1 + random() % 4);
    const size_t least = random() % 4;
    v1::GenerateRequest request = Parse("prompts { text: 'a' } max_tokens: 20 stop: ''");
    request.add_stop(stop);
    request.set_min_tokens(least);
    const v1::GenerateResponse response = Run(request, Bytes(text));
    const size_t at = text.find(stop, least);
    const bool stops = at != std::string::npos;
    EXPECT_EQ(response.choices(0).text(), text.substr(0, at));
    EXPECT_EQ(response.choices(0).finish_reason(), stops ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH);
    EXPECT_EQ(response.usage().completion_tokens(), stops ? at + stop.size() : text.size());
  }
}

TEST_F(CoordinatorTest, AStopStringCancelsTheSequence) {
  const auto generation = Start("prompts { text: 'a' } stop: 'x'");
  backend_.Step();
  EXPECT_TRUE(backend_.AwaitCancelled(1));
  EXPECT_EQ(ReadAll(*generation).status, absl::OkStatus());
}

TEST_F(CoordinatorTest, EchoScoresThePromptAndTheEos) {
  const v1::Choice choice = Choice("prompts { text: 'éb' } echo: true logprobs: 2 max_tokens: 1", {kEos});
  EXPECT_EQ(choice.text(), "éb");
  EXPECT_THAT(choice.token_ids(), ElementsAre(kBos, 0xC3, 0xA9, 'b', kEos));
  ASSERT_EQ(choice.logprobs_size(), 5);
  EXPECT_FALSE(choice.logprobs(0).token().has_logprob());
  std::vector<int> offsets;
  for (int i = 1; i < 5; ++i) {
    EXPECT_EQ(choice.logprobs(i).token().logprob(), choice.token_ids(i) / -4.0);
    EXPECT_EQ(choice.logprobs(i).top_size(), 2);
    offsets.push_back(choice.logprobs(i).text_offset());
  }
  EXPECT_THAT(offsets, ElementsAre(0, 0, 1, 2));
  EXPECT_EQ(Choice("prompts { token_ids { ids: [97, 98] } } echo: true max_tokens: 0", {'x'}).text(), "ab");
}

TEST_F(CoordinatorTest, OrdersChoicesByPromptAndCountsEachPromptOnce) {
  const v1::GenerateResponse response =
      Run(Parse("prompts { text: 'a' } prompts { text: 'bcd' } n: 2 echo: true max_tokens: 2"), {'x'});
  std::vector<std::string> texts;
  for (const v1::Choice& choice : response.choices()) texts.push_back(choice.text());
  EXPECT_THAT(texts, ElementsAre("axx", "axx", "bcdxx", "bcdxx"));
  EXPECT_EQ(response.usage().prompt_tokens(), 6);
  EXPECT_EQ(response.usage().cached_tokens(), 3);
  EXPECT_EQ(response.usage().completion_tokens(), 8);
}

TEST_F(CoordinatorTest, KeepsReasoningOutOfAChatsText) {
  const std::vector<int32_t> script = {kThink, '\n', 'h', 'm', kEndThink, '\n', '\n', 'o', 'k', kEos};
  const v1::Choice chat = Choice(absl::StrCat(kChat, "stop: 'hm'"), script);
  EXPECT_EQ(chat.reasoning(), "hm");
  EXPECT_EQ(chat.text(), "ok");
  const v1::Choice opened =
      Choice(R"(prompts { chat { messages { role: 'user' } template_kwargs_json: '{"think": true}' } })",
             {script.begin() + 2, script.end()});
  EXPECT_EQ(opened.reasoning(), "hm");
  EXPECT_EQ(opened.text(), "ok");
  EXPECT_EQ(Choice(kChat, {'a', kThink, 'b', kEos}).text(), "a<think>b");
  EXPECT_EQ(Choice("prompts { text: 'a' }", script).text(), "<think>\nhm</think>\n\nok");
}

TEST_F(CoordinatorTest, NeverCutsAPromptOrAReplyUnasked) {
  const auto prompt = [](int tokens) {
    return absl::StrCat("prompts { text: '", std::string(tokens - 1, 'a'), "' }");
  };
  EXPECT_EQ(Choice(prompt(63), {'x'}).text(), "x");
  EXPECT_EQ(Choice(prompt(62) + "max_tokens: 9 fit_max_tokens: true", {'x'}).text(), "xx");
  EXPECT_EQ(Choice(prompt(64) + "max_tokens: 0", {'x'}).finish_reason(), v1::FINISH_REASON_LENGTH);
  for (const std::string& request : {prompt(64), prompt(65) + "max_tokens: 0", prompt(62) + "max_tokens: 3",
                                     prompt(62) + "min_tokens: 3", prompt(2) + "max_tokens: 2147483647"}) {
    EXPECT_THAT(Refusal(request).message(), StartsWith("This model's maximum context length is 64 tokens"));
  }
  EXPECT_THAT(Refusal(prompt(70)).message(), HasSubstr("70 in the prompt"));
}

TEST_F(CoordinatorTest, RefusesAHugePromptFromItsStartButStillTokenizesIt) {
  v1::GenerateRequest request;
  std::string& text = *request.add_prompts()->mutable_text();
  for (int i = 0; i < 1'000'000; ++i) text += "鬱";
  EXPECT_THAT(
      coordinator_->Generate("", request, kWhole).status().message(),
      testing::AllOf(StartsWith(kContextOverflow), HasSubstr("first 1048575 of the prompt's 3000000")));
  v1::TokenizeRequest tokenize;
  *tokenize.mutable_prompt() = request.prompts(0);
  EXPECT_EQ(coordinator_->Tokenize("", tokenize).value().token_ids_size(), 3'000'001);
}

TEST_F(CoordinatorTest, NamesTheBadFieldAndSubmitsNothing) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"n", "n: 0"},
      {"n", "n: 9"},
      {"prompt", "prompts {}"},
      {"prompt", "prompts { token_ids {} }"},
      {"prompt", "prompts { token_ids { ids: -1 } }"},
      {"prompt", "prompts { token_ids { ids: 261 } }"},
      {"messages", "prompts { chat {} }"},
      {"max_tokens", "max_tokens: -1"},
      {"min_tokens", "max_tokens: 1 min_tokens: 2"},
      {"logprobs", "logprobs: 21"},
      {"stop", absl::StrCat("stop: '", std::string(20'000, 'a'), "'")},
      {"stop_token_ids", "stop_token_ids: 261"},
      {"temperature", "sampling { temperature: nan }"},
      {"top_k", "sampling { top_k: -2 }"},
      {"top_p", "sampling { top_p: 1.5 }"},
      {"min_p", "sampling { min_p: -1 }"},
      {"repetition_penalty", "sampling { repetition_penalty: 0 }"},
      {"presence_penalty", "sampling { presence_penalty: inf }"},
      {"frequency_penalty", "sampling { frequency_penalty: -3 }"},
      {"logit_bias", "sampling { logit_bias { key: 261 value: 1 } }"},
      {"logit_bias", "sampling { logit_bias { key: 1 value: 101 } }"}};
  for (const auto& [field, setting] : cases) {
    const absl::Status refusal = Refusal("prompts { text: 'a' } " + setting);
    EXPECT_TRUE(absl::IsInvalidArgument(refusal)) << setting;
    EXPECT_THAT(refusal.message(), StartsWith("'" + field + "'"));
  }
  EXPECT_TRUE(absl::IsNotFound(Refusal("prompts { text: 'a' } model: 'other'")));
  EXPECT_THAT(backend_.submitted(), IsEmpty());
}

TEST_F(CoordinatorTest, KeysAndSaltsShareNoCacheEntries) {
  Restart({.api_keys = {"first", "second"}});
  const auto cache_key = [&](std::string_view authorization, std::string_view salt) {
    const auto request = Parse(absl::StrCat("prompts { text: 'a' } cache_salt: '", salt, "'"));
    CHECK_OK(coordinator_->Generate(authorization, request, kWhole));
    return backend_.submitted().back().cache_key;
  };
  const std::string first = cache_key("Bearer first", "");
  EXPECT_EQ(cache_key("bearer first", ""), first);
  EXPECT_NE(cache_key("Bearer second", ""), first);
  EXPECT_NE(cache_key("Bearer second", first), first);
  EXPECT_NE(cache_key("Bearer first", "salt"), first);
  EXPECT_THAT(first, testing::Not(HasSubstr("first")));
  for (const std::string_view wrong : {"", "Bearer ", "Bearer firs", "Bearer first1"}) {
    EXPECT_TRUE(absl::IsUnauthenticated(coordinator_->GetModel(wrong, {}).status()));
    EXPECT_TRUE(absl::IsUnauthenticated(coordinator_->GetCluster(wrong, {}).status()));
    EXPECT_TRUE(absl::IsUnauthenticated(coordinator_->Generate(wrong, Parse(kChat), kWhole).status()));
  }
}

TEST_F(CoordinatorTest, AdmitsARequestWholeOrNotAtAll) {
  const auto running = Start("prompts { text: 'a' } n: 6 max_tokens: 1");
  EXPECT_TRUE(absl::IsResourceExhausted(Refusal("prompts { text: 'a' } n: 3")));
  EXPECT_EQ(backend_.submitted().size(), 6);
  EXPECT_EQ(coordinator_->Readiness(), absl::OkStatus());
  backend_.StepUntilIdle();
  ReadAll(*running);
  EXPECT_EQ(Refusal("prompts { text: 'a' } n: 8"), absl::OkStatus());
}

TEST_F(CoordinatorTest, CancellingOrDroppingAGenerationStopsItsWorkAlone) {
  const auto other = Start("prompts { text: 'a' } max_tokens: 2");
  const auto cancelled = Start("prompts { text: 'a' } n: 4");
  cancelled->Cancel();
  EXPECT_TRUE(absl::IsCancelled(ReadAll(*cancelled).status));
  Start("prompts { text: 'a' } n: 2");
  EXPECT_TRUE(backend_.AwaitCancelled(6));
  backend_.StepUntilIdle();
  EXPECT_EQ(ReadAll(*other).responses.back().usage().completion_tokens(), 2);
}

TEST_F(CoordinatorTest, ABackEndsFailureEndsTheStreamAfterWhatItWrote) {
  const auto generation = Start("prompts { text: 'a' }");
  backend_.Step();
  backend_.Break(absl::UnavailableError("lost a worker"));
  backend_.Step();
  const Generation::Update all = ReadAll(*generation);
  EXPECT_EQ(all.responses.size(), 1);
  EXPECT_EQ(all.status, absl::UnavailableError("lost a worker"));
  EXPECT_EQ(coordinator_->Readiness(), all.status);
  EXPECT_EQ(Refusal(kChat), all.status);
}

TEST_F(CoordinatorTest, GivesUpAReplyThatOutgrowsItsLimit) {
  Restart({.reply_limits = {.max_unread_bytes = 4000}});
  const auto stalled = Start("prompts { text: 'a' }");
  const auto reading = Start("prompts { text: 'a' }");
  for (int step = 0; step < 50; ++step) {
    backend_.Step();
    EXPECT_EQ(Next(*reading).responses.size(), 1);
  }
  EXPECT_TRUE(backend_.AwaitCancelled(1));
  EXPECT_THAT(ReadAll(*stalled).status.message(), HasSubstr("limit of 4000 unread bytes"));
}

TEST(ReplyQueueTest, GivesUpAStreamOnlyWhenAPieceHasWaitedTooLong) {
  ReplyQueue queue(1, kStreamed, {.stall_timeout = absl::Seconds(60)});
  EXPECT_TRUE(queue.Add({}, {}, absl::FromUnixSeconds(0)));
  queue.Read([](const Generation::Update&) {});
  EXPECT_TRUE(queue.Add({}, {}, absl::FromUnixSeconds(1000)));
  EXPECT_TRUE(queue.Add({}, {}, absl::FromUnixSeconds(1060)));
  EXPECT_FALSE(queue.Add({}, {}, absl::FromUnixSeconds(1061)));
  absl::Status status;
  queue.Read([&](const Generation::Update& update) { status = update.status; });
  EXPECT_TRUE(absl::IsDeadlineExceeded(status));
}

TEST_F(CoordinatorTest, DrainingFinishesRunningWorkAndRefusesMore) {
  const auto running = Start("prompts { text: 'a' } max_tokens: 3");
  const std::jthread drainer([&] { coordinator_->Drain(absl::InfiniteDuration()); });
  while (coordinator_->Readiness().ok()) std::this_thread::yield();
  EXPECT_TRUE(absl::IsUnavailable(Refusal(kChat)));
  backend_.StepUntilIdle();
  EXPECT_EQ(ReadAll(*running).status, absl::OkStatus());
}

TEST_F(CoordinatorTest, WorkThatOutlastsTheGraceEndsInAnError) {
  const auto running = Start(kChat);
  coordinator_->Drain(absl::ZeroDuration());
  EXPECT_TRUE(absl::IsUnavailable(ReadAll(*running).status));
  EXPECT_TRUE(backend_.AwaitCancelled(1));
}

}  // namespace
}  // namespace turnout
