#include "model/download.h"

#include <curl/curl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 120;
constexpr int kFruitlessAttempts = 3;
constexpr size_t kSha256Digits = 64;

using Curl = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;

Curl NewRequest(const std::string& url, const HubOptions& options) {
  Curl curl(curl_easy_init(), curl_easy_cleanup);
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl.get(), CURLOPT_USERAGENT, "turnout");
  curl_easy_setopt(curl.get(), CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  if (!options.ca_file.empty()) curl_easy_setopt(curl.get(), CURLOPT_CAINFO, options.ca_file.c_str());
  if (!options.token.empty()) {
    // libcurl drops these credentials when a redirect changes the host, port or scheme.
    curl_easy_setopt(curl.get(), CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl.get(), CURLOPT_XOAUTH2_BEARER, options.token.c_str());
  }
  return curl;
}

absl::Status ToStatus(const Curl& curl, CURLcode code, std::string_view url) {
  if (code == CURLE_OK) return absl::OkStatus();
  long http = 0;
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &http);
  if (http < 400) return absl::UnavailableError(absl::StrCat(url, ": ", curl_easy_strerror(code)));
  const std::string message = absl::StrCat(url, ": HTTP ", http);
  if (http == 404) return absl::NotFoundError(message);
  if (http == 401 || http == 403) return absl::PermissionDeniedError(message);
  return absl::UnavailableError(message);
}

std::string UrlEscape(std::string_view text) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
}

// Gathers the headers of a chain of redirects. For a large file, the hub's own answer says everything, so the
// chain is cut before the storage host.
struct Headers {
  static size_t Receive(char* data, size_t, size_t size, Headers* self) {
    const std::string_view line = absl::StripAsciiWhitespace({data, size});
    if (line.empty() && self->linked()) return CURL_WRITEFUNC_ERROR;
    const std::pair<std::string_view, std::string_view> field = absl::StrSplit(line, absl::MaxSplits(':', 1));
    self->values[absl::AsciiStrToLower(field.first)] = absl::StripAsciiWhitespace(field.second);
    return size;
  }

  bool linked() const { return values.contains("x-linked-etag") && values.contains("x-linked-size"); }

  std::map<std::string, std::string> values;
};

bool IsPlainName(std::string_view name) {
  return !name.empty() &&
         std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '-'; });
}

// Redraws one line on a terminal. In a log it writes a line every ten seconds.
class ProgressBar {
 public:
  ProgressBar(std::string_view label, int64_t total_bytes, int64_t done_bytes, bool enabled)
      : label_(label),
        total_(total_bytes),
        first_(done_bytes),
        enabled_(enabled && total_bytes > 1'000'000) {}
  ProgressBar(const ProgressBar&) = delete;
  ~ProgressBar() {
    if (enabled_ && terminal_) std::fputc('\n', stderr);
  }

  void Update(int64_t done_bytes) {
    constexpr int kWidth = 24;
    const absl::Time now = absl::Now();
    if (!enabled_ || (now < next_draw_ && done_bytes != total_)) return;
    next_draw_ = now + (terminal_ ? absl::Milliseconds(100) : absl::Seconds(10));
    const double seconds = std::max(1e-3, absl::ToDoubleSeconds(now - start_));
    absl::FPrintF(stderr, "%s%s [%-*s] %.0f of %.0f MB, %.1f MB/s%s", terminal_ ? "\r" : "", label_, kWidth,
                  std::string(kWidth * std::min(done_bytes, total_) / total_, '#'), done_bytes / 1e6,
                  total_ / 1e6, (done_bytes - first_) / 1e6 / seconds, terminal_ ? "\x1b[K" : "\n");
  }

 private:
  std::string_view label_;
  int64_t total_;
  int64_t first_;
  bool enabled_;
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  absl::Time start_ = absl::Now();
  absl::Time next_draw_ = start_;
};

int64_t SizeOf(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(size);
}

struct Sink {
  static size_t Receive(char* data, size_t, size_t size, Sink* self) {
    self->bytes += static_cast<int64_t>(size);
    self->progress.Update(self->bytes);
    return self->file.write(data, static_cast<std::streamsize>(size)) ? size : CURL_WRITEFUNC_ERROR;
  }

  std::ofstream file;
  int64_t bytes;
  ProgressBar& progress;
};

// One request for whatever `partial` lacks.
absl::Status DownloadRest(const RemoteFile& file, const fs::path& partial, bool resume, ProgressBar& progress,
                          const HubOptions& options) {
  Sink sink{std::ofstream(partial, std::ios::binary | (resume ? std::ios::app : std::ios::trunc)),
            SizeOf(partial), progress};
  if (!sink.file) return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", partial.string()));
  if (sink.bytes == file.bytes) return absl::OkStatus();
  const Curl curl = NewRequest(file.url, options);
  curl_easy_setopt(curl.get(), CURLOPT_RESUME_FROM_LARGE, curl_off_t{sink.bytes});
  curl_easy_setopt(curl.get(), CURLOPT_BUFFERSIZE, 1L << 20);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, Sink::Receive);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &sink);
  const CURLcode code = curl_easy_perform(curl.get());
  if (!sink.file.flush())
    return absl::ResourceExhaustedError(absl::StrCat("cannot write all of ", partial.string()));
  // The server does not do ranges.
  if (code == CURLE_RANGE_ERROR && resume) return DownloadRest(file, partial, false, progress, options);
  return ToStatus(curl, code, file.url);
}

std::string Sha256(const fs::path& path) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit(context.get(), EVP_sha256());
  std::ifstream file(path, std::ios::binary);
  std::vector<char> buffer(1 << 20);
  while (file.read(buffer.data(), std::ssize(buffer)).gcount() > 0) {
    EVP_DigestUpdate(context.get(), buffer.data(), file.gcount());
  }
  std::string digest(kSha256Digits / 2, '\0');
  EVP_DigestFinal(context.get(), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return absl::BytesToHexString(digest);
}

}  // namespace

absl::StatusOr<RemoteFile> DescribeRemoteFile(std::string_view repository, std::string_view revision,
                                              std::string_view name, const HubOptions& options) {
  const auto url = [&](std::string_view at) {
    return absl::StrCat(options.endpoint, "/", repository, "/resolve/", UrlEscape(at), "/",
                        absl::StrReplaceAll(UrlEscape(name), {{"%2F", "/"}}));
  };
  Headers headers;
  const Curl curl = NewRequest(url(revision), options);
  curl_easy_setopt(curl.get(), CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_HEADERFUNCTION, Headers::Receive);
  curl_easy_setopt(curl.get(), CURLOPT_HEADERDATA, &headers);
  const CURLcode code = curl_easy_perform(curl.get());
  RETURN_IF_ERROR(ToStatus(curl, headers.linked() ? CURLE_OK : code, url(revision)));

  RemoteFile file{.commit = headers.values["x-repo-commit"]};
  file.url = url(file.commit);
  file.etag =
      absl::StrReplaceAll(headers.values[headers.values.contains("x-linked-etag") ? "x-linked-etag" : "etag"],
                          {{"W/", ""}, {"\"", ""}});
  curl_off_t length = -1;
  curl_easy_getinfo(curl.get(), CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
  if (!absl::SimpleAtoi(headers.values["x-linked-size"], &file.bytes)) file.bytes = length;
  // Both become file names.
  if (!IsPlainName(file.commit) || !IsPlainName(file.etag)) {
    return absl::UnavailableError(
        absl::StrCat(url(revision), ": the answer has no usable X-Repo-Commit and ETag"));
  }
  return file;
}

absl::Status Download(const RemoteFile& file, const fs::path& partial, std::string_view label,
                      const HubOptions& options) {
  std::error_code error;
  if (SizeOf(partial) > file.bytes) fs::remove(partial, error);
  int64_t most_bytes = SizeOf(partial);
  if (const fs::space_info space = fs::space(partial.parent_path(), error);
      !error && std::cmp_greater(file.bytes - most_bytes, space.available)) {
    return absl::ResourceExhaustedError(absl::StrFormat("%s needs %.1f GB more, but %s has %.1f GB free",
                                                        label, (file.bytes - most_bytes) / 1e9,
                                                        options.cache.string(), space.available / 1e9));
  }
  ProgressBar progress(label, file.bytes, most_bytes, options.show_progress);
  for (int fruitless = 0;;) {
    const absl::Status status = DownloadRest(file, partial, true, progress, options);
    if (status.ok()) break;
    fruitless = SizeOf(partial) > most_bytes ? 0 : fruitless + 1;
    if (!absl::IsUnavailable(status) || fruitless == kFruitlessAttempts) return status;
    most_bytes = std::max(most_bytes, SizeOf(partial));
    absl::SleepFor(absl::Milliseconds(500) * fruitless);
  }
  if ((file.bytes >= 0 && SizeOf(partial) != file.bytes) ||
      (file.etag.size() == kSha256Digits && Sha256(partial) != file.etag)) {
    fs::remove(partial, error);
    return absl::DataLossError(
        absl::StrCat(file.url, ": the download has the wrong size or checksum; try again"));
  }
  return absl::OkStatus();
}

}  // namespace turnout
