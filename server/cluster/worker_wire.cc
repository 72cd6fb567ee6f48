#include "server/cluster/worker_wire.h"

namespace turnout {
namespace {

std::vector<int32_t> ToVector(const google::protobuf::RepeatedField<int32_t>& field) {
  return {field.begin(), field.end()};
}

void Write(const TokenLogprob& token, worker::Token& wire) {
  wire.set_id(token.token);
  wire.set_logprob(token.logprob);
}

void Write(const SampleResult& result, worker::Token& wire) {
  Write(result.chosen, wire);
  for (const TokenLogprob& alternative : result.top) Write(alternative, *wire.add_top());
}

SampleResult Read(const worker::Token& wire) {
  SampleResult result{.chosen = {wire.id(), wire.logprob()}};
  for (const worker::Token& alternative : wire.top())
    result.top.push_back({alternative.id(), alternative.logprob()});
  return result;
}

}  // namespace

worker::Error ToWire(const absl::Status& status) {
  worker::Error error;
  error.set_code(status.raw_code());
  error.set_message(status.message());
  return error;
}

absl::Status FromWire(const worker::Error& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
}

worker::ModelSettings ToWire(const ModelOptions& options) {
  worker::ModelSettings settings;
  if (options.weights) settings.set_weight_format(static_cast<int>(*options.weights));
  settings.set_kv_format(static_cast<int>(options.kv));
  settings.set_context(options.context);
  settings.set_sampled_tokens(options.sampled_tokens);
  settings.set_capacity_factor(options.capacity_factor);
  settings.set_synthetic_weights(options.synthetic_weights);
  return settings;
}

ModelOptions FromWire(const worker::ModelSettings& settings) {
  ModelOptions options;
  if (settings.has_weight_format()) options.weights = static_cast<WeightFormat>(settings.weight_format());
  options.kv = static_cast<KvFormat>(settings.kv_format());
  options.context = settings.context();
  options.sampled_tokens = settings.sampled_tokens();
  options.capacity_factor = settings.capacity_factor();
  options.synthetic_weights = settings.synthetic_weights();
  return options;
}

worker::EngineSettings ToWire(const EngineOptions& options) {
  worker::EngineSettings settings;
  settings.set_kv_tokens(options.kv_tokens);
  settings.set_step_rows(options.step_rows);
  settings.set_step_samples(options.step_samples);
  settings.set_max_requests(options.max_requests);
  if (options.plan_ahead) settings.set_plan_ahead(*options.plan_ahead);
  return settings;
}

EngineOptions FromWire(const worker::EngineSettings& settings) {
  return {.kv_tokens = settings.kv_tokens(),
          .step_rows = settings.step_rows(),
          .step_samples = settings.step_samples(),
          .max_requests = settings.max_requests(),
          .plan_ahead = settings.has_plan_ahead() ? std::optional(settings.plan_ahead()) : std::nullopt};
}

worker::Limits ToWire(const TokenLimits& limits) {
  worker::Limits wire;
  wire.set_context_tokens(limits.context_tokens);
  wire.set_kv_tokens(limits.kv_tokens);
  wire.set_vocab_tokens(limits.vocab_tokens);
  wire.set_max_requests(limits.max_requests);
  return wire;
}

TokenLimits FromWire(const worker::Limits& limits) {
  return {.context_tokens = limits.context_tokens(),
          .kv_tokens = limits.kv_tokens(),
          .vocab_tokens = limits.vocab_tokens(),
          .max_requests = limits.max_requests()};
}

worker::Request ToWire(const TokenRequest& request) {
  const SamplingSettings& sampling = request.sampling;
  worker::Request wire;
  wire.set_id(request.id);
  wire.mutable_prompt()->Add(request.prompt.begin(), request.prompt.end());
  wire.mutable_generated()->Add(request.generated.begin(), request.generated.end());
  wire.set_temperature(sampling.temperature);
  wire.set_top_k(sampling.top_k);
  wire.set_top_p(sampling.top_p);
  wire.set_min_p(sampling.min_p);
  wire.set_repetition_penalty(sampling.repetition_penalty);
  wire.set_presence_penalty(sampling.presence_penalty);
  wire.set_frequency_penalty(sampling.frequency_penalty);
  for (const auto& [token, bias] : sampling.logit_bias) {
    worker::Request::Bias* entry = wire.add_logit_bias();
    entry->set_token(token);
    entry->set_bias(bias);
  }
  wire.set_seed(sampling.seed);
  wire.set_choice(sampling.choice);
  wire.set_max_tokens(request.max_tokens);
  wire.set_min_tokens(request.min_tokens);
  wire.mutable_stop_tokens()->Add(request.stop_tokens.begin(), request.stop_tokens.end());
  wire.set_top_logprobs(request.top_logprobs);
  wire.set_prompt_logprobs(request.prompt_logprobs);
  wire.set_cache_key(request.cache_key);
  return wire;
}

TokenRequest FromWire(const worker::Request& request) {
  TokenRequest result{.id = request.id(),
                      .prompt = ToVector(request.prompt()),
                      .generated = ToVector(request.generated()),
                      .sampling = {.temperature = request.temperature(),
                                   .top_k = request.top_k(),
                                   .top_p = request.top_p(),
                                   .min_p = request.min_p(),
                                   .repetition_penalty = request.repetition_penalty(),
                                   .presence_penalty = request.presence_penalty(),
                                   .frequency_penalty = request.frequency_penalty(),
                                   .seed = request.seed(),
                                   .choice = request.choice()},
                      .max_tokens = request.max_tokens(),
                      .min_tokens = request.min_tokens(),
                      .stop_tokens = ToVector(request.stop_tokens()),
                      .top_logprobs = request.top_logprobs(),
                      .prompt_logprobs = request.prompt_logprobs(),
                      .cache_key = request.cache_key()};
  for (const auto& entry : request.logit_bias())
    result.sampling.logit_bias.emplace_back(entry.token(), entry.bias());
  return result;
}

worker::Events ToWire(const std::vector<TokenEvent>& events) {
  worker::Events result;
  for (const TokenEvent& event : events) {
    worker::Event& wire = *result.add_events();
    wire.set_id(event.id);
    for (const SampleResult& score : event.prompt_logprobs) Write(score, *wire.add_prompt_logprobs());
    if (event.token) Write(*event.token, *wire.mutable_token());
    wire.set_position(event.position);
    wire.set_cached_tokens(event.cached_tokens);
    wire.set_finish(static_cast<int>(event.finish));
    if (!event.error.ok()) *wire.mutable_error() = ToWire(event.error);
  }
  return result;
}

std::vector<TokenEvent> FromWire(const worker::Events& events) {
  std::vector<TokenEvent> result;
  result.reserve(events.events_size());
  for (const worker::Event& wire : events.events()) {
    TokenEvent& event = result.emplace_back();
    event.id = wire.id();
    for (const worker::Token& score : wire.prompt_logprobs()) event.prompt_logprobs.push_back(Read(score));
    if (wire.has_token()) event.token = Read(wire.token());
    event.position = wire.position();
    event.cached_tokens = wire.cached_tokens();
    event.finish = static_cast<FinishReason>(wire.finish());
    event.error = FromWire(wire.error());
  }
  return result;
}

void SetPlacement(const Placement& placement, worker::Assignment& assignment) {
  for (const std::vector<int>& layer : placement) {
    assignment.add_placement()->mutable_workers()->Add(layer.begin(), layer.end());
  }
}

Placement GetPlacement(const worker::Assignment& assignment) {
  Placement placement;
  for (const auto& layer : assignment.placement()) placement.push_back(ToVector(layer.workers()));
  return placement;
}

}  // namespace turnout
