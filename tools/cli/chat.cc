#include "tools/cli/chat.h"

#include <unistd.h>

#include <chrono>
#include <iostream>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "grpcpp/create_channel.h"
#include "model/text/utf8.h"
#include "turnout/v1/inference.grpc.pb.h"

namespace turnout {
namespace {

class Conversation {
 public:
  explicit Conversation(const ChatOptions& options)
      : options_(options),
        stub_(
            v1::Inference::NewStub(grpc::CreateChannel(options.target, grpc::InsecureChannelCredentials()))) {
    Clear();
  }

  absl::StatusOr<std::string> ModelName() {
    grpc::ClientContext context;
    Authorize(context);
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(10));
    v1::Model model;
    RETURN_IF_ERROR(Convert(stub_->GetModel(&context, {}, &model)));
    return model.name();
  }

  void Clear() {
    history_.Clear();
    if (!options_.system.empty()) Append(history_, "system", options_.system);
  }

  // Prints the answer as it comes.
  absl::Status Say(std::string_view text) {
    if (!IsValidUtf8(text) || !IsValidUtf8(options_.system))
      return absl::InvalidArgumentError("the message is not valid UTF-8");
    v1::GenerateRequest request;
    v1::Chat& chat = *request.add_prompts()->mutable_chat() = history_;
    Append(chat, "user", text);
    if (options_.temperature) request.mutable_sampling()->set_temperature(*options_.temperature);
    if (options_.max_tokens) request.set_max_tokens(*options_.max_tokens);
    request.set_fit_max_tokens(true);

    grpc::ClientContext context;
    Authorize(context);
    const auto stream = stub_->GenerateStream(&context, request);
    std::string answer;
    for (v1::GenerateResponse response; stream->Read(&response);) {
      for (const v1::Choice& choice : response.choices()) {
        std::cerr << choice.reasoning();
        std::cout << choice.text() << std::flush;
        answer += choice.text();
      }
    }
    std::cout << '\n' << std::flush;
    RETURN_IF_ERROR(Convert(stream->Finish()));
    Append(chat, "assistant", answer);
    history_ = std::move(chat);
    return absl::OkStatus();
  }

 private:
  static void Append(v1::Chat& chat, std::string_view role, std::string_view content) {
    v1::Message& message = *chat.add_messages();
    message.set_role(role);
    message.set_content(content);
  }

  void Authorize(grpc::ClientContext& context) const {
    if (!options_.api_key.empty()) context.AddMetadata("authorization", "Bearer " + options_.api_key);
  }

  absl::Status Convert(const grpc::Status& status) const {
    const bool unreachable = status.error_code() == grpc::StatusCode::UNAVAILABLE;
    return {static_cast<absl::StatusCode>(status.error_code()),
            unreachable
                ? absl::StrCat("no gRPC server is ready at ", options_.target, ": ", status.error_message())
                : status.error_message()};
  }

  const ChatOptions& options_;
  std::unique_ptr<v1::Inference::Stub> stub_;
  v1::Chat history_;
};

}  // namespace

absl::Status Chat(const ChatOptions& options) {
  Conversation conversation(options);
  ASSIGN_OR_RETURN(const std::string name, conversation.ModelName());
  const bool terminal = isatty(STDIN_FILENO) != 0;
  if (terminal) std::cout << "Chatting with " << name << ". /clear starts again and Ctrl-D leaves.\n";
  const std::string_view prompt = terminal ? "\n> " : "";
  for (std::string line; std::cout << prompt && std::getline(std::cin, line);) {
    const std::string_view text = absl::StripTrailingAsciiWhitespace(absl::StripPrefix(line, "\xEF\xBB\xBF"));
    if (text == "/clear") {
      conversation.Clear();
    } else if (!text.empty()) {
      absl::Status status = conversation.Say(text);
      if (!status.ok() && !terminal) return status;
      if (!status.ok()) std::cerr << "error: " << status.message() << '\n';
    }
  }
  if (terminal) std::cout << '\n';
  return absl::OkStatus();
}

}  // namespace turnout
