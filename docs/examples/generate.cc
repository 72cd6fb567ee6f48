// Asks a Turnout server one question over gRPC, whole and then streamed. See docs/grpc.md.
#include <grpcpp/create_channel.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <string>

#include "turnout/v1/inference.grpc.pb.h"

namespace {

namespace pb = turnout::v1;

void Prepare(grpc::ClientContext& context) {
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(120));
  if (const char* key = std::getenv("TURNOUT_API_KEY")) {
    context.AddMetadata("authorization", std::string("Bearer ") + key);
  }
}

grpc::Status PrintWhole(pb::Inference::Stub& stub, const pb::GenerateRequest& request) {
  grpc::ClientContext context;
  Prepare(context);
  pb::GenerateResponse response;
  grpc::Status status = stub.Generate(&context, request, &response);
  if (status.ok()) std::cout << response.choices(0).text() << "\n";
  return status;
}

grpc::Status PrintStreamed(pb::Inference::Stub& stub, const pb::GenerateRequest& request) {
  grpc::ClientContext context;
  Prepare(context);
  const auto stream = stub.GenerateStream(&context, request);
  for (pb::GenerateResponse response; stream->Read(&response);) {
    for (const pb::Choice& piece : response.choices()) std::cout << piece.text() << std::flush;
    if (response.has_usage()) std::cout << "\n" << response.usage().completion_tokens() << " tokens\n";
  }
  return stream->Finish();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: generate_example HOST:PORT QUESTION\n";
    return 2;
  }
  pb::GenerateRequest request;
  pb::Message& message = *request.add_prompts()->mutable_chat()->add_messages();
  message.set_role("user");
  message.set_content(argv[2]);
  request.mutable_sampling()->set_temperature(0.7F);
  request.mutable_sampling()->set_seed(1);
  request.set_max_tokens(64);

  const auto stub = pb::Inference::NewStub(grpc::CreateChannel(argv[1], grpc::InsecureChannelCredentials()));
  grpc::Status status = PrintWhole(*stub, request);
  if (status.ok()) status = PrintStreamed(*stub, request);
  if (!status.ok()) std::cerr << status.error_message() << "\n";
  return status.ok() ? 0 : 1;
}
