// Streams from turnout.v1.Inference, with all calls on one completion queue.
#include <google/protobuf/json/json.h>
#include <grpcpp/grpcpp.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "tools/bench/client.h"
#include "turnout/v1/inference.grpc.pb.h"

namespace turnout::bench {
namespace {

class GrpcClient final : public Client {
 public:
  GrpcClient(const BenchOptions& options, v1::GenerateRequest request)
      : options_(options), request_(std::move(request)) {
    const bool secure = options.url.starts_with("grpcs:");
    stub_ = v1::Inference::NewStub(
        grpc::CreateChannel(options.url.substr(options.url.find("://") + 3),
                            secure ? grpc::SslCredentials({}) : grpc::InsecureChannelCredentials()));
  }

  absl::StatusOr<ServedModel> Connect() override {
    grpc::ClientContext context;
    Prepare(context);
    v1::GetModelRequest request;
    request.set_model(options_.model);
    v1::Model model;
    RETURN_IF_ERROR(ToStatus(stub_->GetModel(&context, request, &model)));
    request_.set_model(model.name());
    return ServedModel{model.name(), model.vocab_size()};
  }

  void Start(const std::vector<int32_t>& prompt) override {
    request_.clear_prompts();
    request_.add_prompts()->mutable_token_ids()->mutable_ids()->Assign(prompt.begin(), prompt.end());
    auto call = std::make_unique<Call>();
    void* tag = call.get();
    Prepare(call->context);
    call->trace.sent = Clock::now();
    call->reader = stub_->AsyncGenerateStream(&call->context, request_, &queue_, tag);
    running_[tag] = std::move(call);
  }

  Trace WaitForOne() override {
    for (;;) {
      void* tag = nullptr;
      bool ok = false;
      queue_.Next(&tag, &ok);
      Call& call = *static_cast<Call*>(tag);
      if (call.finishing) {
        call.trace.status = ToStatus(call.status);
        return std::move(running_.extract(tag).mapped()->trace);
      }
      if (!ok) {
        call.finishing = true;
        call.reader->Finish(&call.status, tag);
        continue;
      }
      // The first event is the call's start, and finds the response still empty.
      if (!call.response.choices().empty() && !call.response.choices(0).token_ids().empty()) {
        call.trace.pieces.push_back(Clock::now());
      }
      if (call.response.has_usage()) call.trace.output_tokens = call.response.usage().completion_tokens();
      call.reader->Read(&call.response, tag);
    }
  }

 private:
  struct Call {
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateResponse>> reader;
    v1::GenerateResponse response;
    grpc::Status status;
    bool finishing = false;
    Trace trace;
  };

  void Prepare(grpc::ClientContext& context) const {
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(options_.timeout_seconds));
    if (!options_.api_key.empty()) context.AddMetadata("authorization", "Bearer " + options_.api_key);
  }

  absl::Status ToStatus(const grpc::Status& status) const {
    if (status.ok()) return absl::OkStatus();
    return {static_cast<absl::StatusCode>(status.error_code()),
            absl::StrCat(options_.url, ": ", status.error_message())};
  }

  const BenchOptions& options_;
  v1::GenerateRequest request_;
  std::unique_ptr<v1::Inference::Stub> stub_;
  grpc::CompletionQueue queue_;
  absl::flat_hash_map<void*, std::unique_ptr<Call>> running_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Client>> NewGrpcClient(const BenchOptions& options,
                                                      const nlohmann::json& extra_body) {
  nlohmann::json fields = {{"max_tokens", options.output_tokens},
                           {"ignore_eos", true},
                           {"sampling", {{"temperature", options.temperature}}}};
  if (options.top_k > 0) fields["sampling"]["top_k"] = options.top_k;
  // Sampling fields are at the top of an HTTP request, and the same extra body should suit both protocols.
  for (const auto& [key, value] : extra_body.items()) {
    (v1::Sampling::descriptor()->FindFieldByName(key) != nullptr ? fields["sampling"] : fields)[key] = value;
  }
  v1::GenerateRequest request;
  if (const absl::Status status = google::protobuf::json::JsonStringToMessage(fields.dump(), &request);
      !status.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("--extra-body: ", status.message()));
  }
  return std::make_unique<GrpcClient>(options, std::move(request));
}

}  // namespace turnout::bench
