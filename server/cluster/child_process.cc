#include "server/cluster/child_process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"

namespace turnout {
namespace {

constexpr int kCannotExecute = 127;
constexpr int kCloseRangeSyscall = 436;  // The same on every architecture, and newer than our C library.

// Runs between fork and exec, where only async-signal-safe calls are allowed.
[[noreturn]] void BecomeChild(pid_t parent, char* const* arguments, char* const* environment) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  // Ctrl-C reaches the whole process group, but the parent needs its children while it finishes its requests.
  signal(SIGINT, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  syscall(kCloseRangeSyscall, STDERR_FILENO + 1, ~0U, 0);
  execve(arguments[0], arguments, environment);
  _exit(kCannotExecute);
}

}  // namespace

ChildProcess::ChildProcess(std::vector<std::string> command, std::string variable,
                           std::function<void(absl::Status)> on_exit)
    // The kernel kills the child when the thread that forked it ends, so that must be a thread of ours.
    : thread_(&ChildProcess::Supervise, this, std::move(command), std::move(variable), std::move(on_exit)) {
  launched_.WaitForNotification();
}

ChildProcess::~ChildProcess() {
  {
    absl::MutexLock lock(mutex_);
    killed_ = true;
    if (pid_ > 0) kill(pid_, SIGKILL);
  }
  thread_.join();
}

void ChildProcess::Supervise(std::vector<std::string> command, std::string variable,
                             const std::function<void(absl::Status)>& on_exit) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const std::string name = variable.substr(0, variable.find('=') + 1);
  std::vector<char*> environment = {variable.data()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with(name)) environment.push_back(*entry);
  }
  environment.push_back(nullptr);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid == 0) BecomeChild(parent, arguments.data(), environment.data());
  const int fork_error = errno;
  {
    absl::MutexLock lock(mutex_);
    pid_ = pid;
  }
  launched_.Notify();
  if (pid < 0) return on_exit(absl::ErrnoToStatus(fork_error, "cannot start a process"));

  siginfo_t ending{};
  while (waitid(P_PID, pid, &ending, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
  }
  {
    absl::MutexLock lock(mutex_);
    waitpid(std::exchange(pid_, -1), nullptr, 0);
    if (killed_) return;
  }
  on_exit(absl::UnavailableError(absl::StrFormat(
      "%s (pid %d) %s %d", command[0], pid,
      ending.si_code == CLD_EXITED ? "exited with code" : "was ended by signal", ending.si_status)));
}

}  // namespace turnout
