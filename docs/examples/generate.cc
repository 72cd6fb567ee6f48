// Asks a Turnout server one question over gRPC, whole and then streamed. See docs/grpc.md.
#include <grpcpp/create_channel.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <string>

#include "turnout/v1/inference.grpc.pb.h"

namespace {

namespace v1 = turnout::v1;

void Prepare(grpc::ClientContext& context) {
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(120));
  if (const char* key = std::getenv("TURNOUT_API_KEY")) {
    context.AddMetadata("authorization", std::string("Bearer ") + key);
  }
}

grpc::Status PrintWhole(v1::Inference::Stub& stub, const v1::GenerateRequest& request) {
  grpc::ClientContext context;
  Prepare(context);
  v1::GenerateResponse response;
  grpc::Status status = stub.Generate(&context, request, &response);
  if (status.ok()) std::cout << response.choices(0).text() << "\n";
  return status;
}

grpc::Status PrintStreamed(v1::Inference::Stub& stub, const v1::GenerateRequest& request) {
  grpc::ClientContext context;
  Prepare(context);
  const auto stream = stub.GenerateStream(&context, request);
  for (v1::GenerateResponse response; stream->Read(&response);) {
    for (const v1::Choice& piece : response.choices()) std::cout << piece.text() << std::flush;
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
  v1::GenerateRequest request;
  v1::Message& message = *request.add_prompts()->mutable_chat()->add_messages();
  message.set_role("user");
  message.set_content(argv[2]);
  request.mutable_sampling()->set_temperature(0.7F);
  request.mutable_sampling()->set_seed(1);
  request.set_max_tokens(64);

  const auto stub = v1::Inference::NewStub(grpc::CreateChannel(argv[1], grpc::InsecureChannelCredentials()));
  grpc::Status status = PrintWhole(*stub, request);
  if (status.ok()) status = PrintStreamed(*stub, request);
  if (!status.ok()) std::cerr << status.error_message() << "\n";
  return status.ok() ? 0 : 1;
}
