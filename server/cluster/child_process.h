// A process that cannot outlive this one.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace turnout {

class ChildProcess {
 public:
  // `command` starts with the program's path. `variable` (NAME=VALUE) overrides the inherited environment.
  // `on_exit` is told, on another thread, if the child cannot start or ends before this is destroyed.
  ChildProcess(std::vector<std::string> command, std::string variable,
               std::function<void(absl::Status)> on_exit);
  // Kills the child and waits for it.
  ~ChildProcess();

 private:
  void Supervise(std::vector<std::string> command, std::string variable,
                 const std::function<void(absl::Status)>& on_exit);

  absl::Notification launched_;
  absl::Mutex mutex_;
  pid_t pid_ ABSL_GUARDED_BY(mutex_) = -1;  // Positive only while the id cannot belong to another process.
  bool killed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace turnout
