// Writes the public service's responses as the JSON that OpenAI clients read.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/api/openai_request.h"
#include "server/cluster/inference.h"
#include "turnout/v1/inference.pb.h"

namespace turnout {

// The reply to one chat or completion request.
class CompletionWriter {
 public:
  CompletionWriter(const ReplyForm& form, std::string_view model);

  std::string Whole(const v1::GenerateResponse& response) const;
  // The server-sent events for the next update of a stream.
  std::string Events(const Generation::Update& update);

 private:
  void AppendChoice(const v1::Choice& choice, std::string& out) const;
  void AppendRoleOnce(int index, std::string& out);

  ReplyForm form_;
  std::string head_;  // Every object's text up to its first choice.
  std::string_view chunk_tail_;
  std::vector<bool> role_sent_;
};

int HttpStatusOf(const absl::Status& error);
std::string ErrorJson(const absl::Status& error);
// For what HTTP itself refuses, such as an unknown path.
std::string RefusalJson(std::string_view message);

std::string ModelJson(const v1::Model& model);
std::string ModelListJson(const v1::Model& model);
std::string TokenizerInfoJson(const v1::Model& model);
std::string TokensJson(const v1::TokenizeResponse& response);
std::string DetokenizedJson(const v1::DetokenizeResponse& response);
std::string ClusterJson(const v1::Cluster& cluster);

// 32 random hexadecimal digits.
std::string RandomId();

}  // namespace turnout
