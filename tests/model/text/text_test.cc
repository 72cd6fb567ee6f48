// What needs no reference implementation. The Python tests beside this file compare with those.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "model/text/chat_template.h"
#include "model/text/marked_text.h"
#include "model/text/stop_matcher.h"
#include "model/text/tokenizer.h"

namespace turnout {
namespace {

using ::testing::HasSubstr;

std::string RandomLetters(std::mt19937& random, size_t limit) {
  std::string text(random() % limit, 'a');
  for (char& letter : text) letter += static_cast<char>(random() % 3);
  return text;
}

TEST(StopMatcher, StopsInsideAPiece) {
  StopMatcher matcher({"", "een bl"});
  EXPECT_EQ(matcher.Add("red"), "red");
  EXPECT_EQ(matcher.Add(" green"), " gr");
  EXPECT_FALSE(matcher.stopped());
  EXPECT_EQ(matcher.Add(" blue"), "");
  EXPECT_TRUE(matcher.stopped());
  EXPECT_EQ(matcher.Add("more") + matcher.Finish(), "");
}

TEST(StopMatcher, ReleasesAFalseStartAtTheEnd) {
  StopMatcher matcher({"blue!", "é"});
  EXPECT_EQ(matcher.Add("è"), "è");
  EXPECT_EQ(matcher.Add(" blue"), " ");
  EXPECT_EQ(matcher.Finish(), "blue");
  EXPECT_FALSE(matcher.stopped());
}

TEST(StopMatcher, AgreesWithASearchOfTheWholeText) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    const std::vector<std::string> stops = {RandomLetters(random, 7) + "a", RandomLetters(random, 7) + "b"};
    StopMatcher matcher(stops);
    std::string text;
    std::string sent;
    for (int i = 0; i < 8; ++i) {
      const std::string piece = RandomLetters(random, 5);
      text += piece;
      sent += matcher.Add(piece);
    }
    // The two end in different letters, so they cannot end at the same place.
    const auto end_of = [&](const std::string& stop) {
      return std::min(text.find(stop), text.size()) + stop.size();
    };
    const bool found[] = {text.find(stops[0]) != std::string::npos, text.find(stops[1]) != std::string::npos};
    const std::string& first = stops[!found[0] || (found[1] && end_of(stops[1]) < end_of(stops[0]))];
    EXPECT_EQ(matcher.stopped(), found[0] || found[1]);
    ASSERT_EQ(sent + matcher.Finish(), text.substr(0, text.find(first)));
  }
}

TEST(MarkedText, MarksFollowTheirBytes) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 500; ++trial) {
    MarkedText text;  // The marked letters are the capital ones.
    for (int i = 0; i < 8; ++i) {
      const bool marked = random() % 2 == 0;
      const std::string piece = RandomLetters(random, 4);
      text.Append(marked ? absl::AsciiStrToUpper(piece) : piece, marked);
    }
    text.Append(text.Slice(random() % 10, random() % 20)
                    .Replace("a", MarkedText("xy"))
                    .Replace("B", MarkedText("Z")));
    for (size_t i = 0; i < text.size(); ++i) ASSERT_EQ(text.IsMarked(i), absl::ascii_isupper(text.str()[i]));
  }
}

TEST(StandIn, PrintsEveryIdAndEncodesWithinItsVocabulary) {
  for (const int32_t size : {100, 1000}) {
    const Tokenizer tokenizer = Tokenizer::StandIn(size);
    EXPECT_EQ(tokenizer.vocab_size(), size);
    for (int32_t id = 0; id < size; ++id) {
      EXPECT_THAT(tokenizer.Decode({&id, 1}, true), testing::MatchesRegex("[[:print:]\n]+"));
    }
    EXPECT_THAT(*tokenizer.Encode("größe 🦉", true), testing::Each(testing::Lt(size)));
    EXPECT_EQ(tokenizer.TokenBytes(-1), "");
    EXPECT_EQ(tokenizer.TokenBytes(size), "");
  }
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  for (const char* text : {"a\xFF", "\xE9\xAC", "\xED\xA0\x80", "\xC0\x80"}) {
    EXPECT_THAT(Tokenizer::StandIn(256).Encode(text, true).status().message(), HasSubstr("UTF-8"));
  }
}

TEST(ChatTemplate, ServesManyThreadsAtOnce) {
  const Tokenizer tokenizer = Tokenizer::StandIn(256);
  const ChatTemplate chat = ChatTemplate::StandIn(tokenizer);
  std::vector<std::jthread> threads;
  for (const std::string word : {"one", "two", "three", "four"}) {
    threads.emplace_back([&, word] {
      for (int i = 0; i < 200; ++i) {
        const auto ids = chat.Encode({.messages_json = R"([{"role": "user", "content": ")" + word + "\"}]"});
        ASSERT_EQ(tokenizer.Decode(ids.value(), true), "user: " + word + "\nassistant:");
      }
    });
  }
}

TEST(ChatTemplate, RefusesBrokenJsonWithoutQuotingIt) {
  const ChatTemplate chat = ChatTemplate::StandIn(Tokenizer::StandIn(256));
  EXPECT_EQ(
      chat.Render({.messages_json = R"(["secret)"}).status(),
      absl::InvalidArgumentError("chat template: cannot read the messages: it is not valid JSON at byte 9"));
  EXPECT_THAT(chat.Render({.messages_json = std::string(100'000, '[')}).status().message(),
              HasSubstr("nested"));
}

}  // namespace
}  // namespace turnout
