// Lets Python tests call the text library: each line of input is a JSON request, and gets one line in reply.
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "model/text/chat_template.h"
#include "model/text/detokenizer.h"
#include "model/text/tokenizer.h"

namespace turnout {
namespace {

using Json = nlohmann::json;

class Probe {
 public:
  absl::StatusOr<Json> Handle(const Json& request) {
    const std::string op = request.at("op");
    if (op == "load") return Load(request.at("folder"));
    if (op == "encode") return Encode(request);
    if (op == "decode") return Decode(request);
    if (op == "template") {
      ASSIGN_OR_RETURN(template_, ChatTemplate::FromSource(request.at("source"), tokenizer_));
      return Json::object();
    }
    return Chat(request);
  }

 private:
  absl::StatusOr<Json> Load(const std::string& folder) {
    ASSIGN_OR_RETURN(tokenizer_, Tokenizer::Load(folder));
    ASSIGN_OR_RETURN(template_, ChatTemplate::Load(folder, tokenizer_));
    return Json{{"vocab_size", tokenizer_.vocab_size()}, {"eos_id", tokenizer_.eos_id().value_or(-1)}};
  }

  absl::StatusOr<Json> Encode(const Json& request) const {
    const MarkedText text(request.at("text"), request.value("marked", false));
    const auto start = std::chrono::steady_clock::now();
    ASSIGN_OR_RETURN(const std::vector<int32_t> ids,
                     tokenizer_.Encode(text, request.value("add_special_tokens", true)));
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    return Json{{"ids", ids}, {"seconds", seconds.count()}};
  }

  Json Decode(const Json& request) const {
    const std::vector<int32_t> ids = request.at("ids");
    const bool skip = request.value("skip_special_tokens", false);
    Detokenizer detokenizer(tokenizer_, {skip, request.value("continues_text", false)});
    Json pieces;
    for (const int32_t id : ids) pieces.push_back(detokenizer.Add(id));
    pieces.push_back(detokenizer.Finish());
    return {{"text", tokenizer_.Decode(ids, skip)}, {"pieces", pieces}};
  }

  absl::StatusOr<Json> Chat(const Json& request) const {
    const Conversation conversation{.messages_json = request.at("messages"),
                                    .tools_json = request.at("tools"),
                                    .kwargs_json = request.at("kwargs"),
                                    .add_generation_prompt = request.value("add_generation_prompt", true),
                                    .continue_final_message = request.value("continue_final_message", false),
                                    .parse_control_tokens = request.value("parse_control_tokens", false),
                                    .now = absl::FromUnixSeconds(request.at("now"))};
    ASSIGN_OR_RETURN(const MarkedText text, template_.Render(conversation));
    ASSIGN_OR_RETURN(const std::vector<int32_t> ids, template_.Encode(conversation));
    return Json{{"text", text.str()}, {"ids", ids}};
  }

  Tokenizer tokenizer_ = Tokenizer::StandIn(256);
  ChatTemplate template_ = ChatTemplate::StandIn(tokenizer_);
};

}  // namespace
}  // namespace turnout

int main() {
  std::ios::sync_with_stdio(false);
  turnout::Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<turnout::Json> reply = probe.Handle(turnout::Json::parse(line));
    // dump() throws on invalid UTF-8, so every test also checks for that.
    std::cout << reply.value_or(turnout::Json{{"error", reply.status().message()}}).dump() << '\n'
              << std::flush;
  }
}
