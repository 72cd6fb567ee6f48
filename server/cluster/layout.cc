#include "server/cluster/layout.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "server/cluster/remote_engine.h"
#include "server/engine/engine.h"

namespace turnout {

absl::StatusOr<std::unique_ptr<TokenBackend>> StartLayout(const LayoutOptions& options,
                                                          const BackendFactory& make_backend) {
  if (options.expert_workers > 0) return StartRemoteEngine(options);
  LoadedModel loaded;
  ASSIGN_OR_RETURN(loaded.backend, make_backend(options.device, options.threads));
  ASSIGN_OR_RETURN(loaded.model, Model::Load(options.folder, options.model, *loaded.backend));
  return Engine::Create(std::move(loaded), options.engine);
}

}  // namespace turnout
