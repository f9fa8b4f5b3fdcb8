#pragma once

// What the programs that turn one model's folder into another share: flags, progress and ids.

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <hyperexpert/pretrained/token_ids.hpp>
#include <hyperexpert/walk/model_job.hpp>
#include <iostream>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "progress.hpp"
#include "resumable.hpp"

namespace example {

/// "3,11-18"
inline std::vector<hx::Index> parse_layers(const std::string& text) {
  std::vector<hx::Index> layers;
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');) {
    const char* end = item.data() + item.size();
    std::uint16_t first = 0;
    auto read = std::from_chars(item.data(), end, first);
    std::uint16_t last = first;
    if (read.ec == std::errc{} && *read.ptr == '-') read = std::from_chars(read.ptr + 1, end, last);
    hx::require(read.ec == std::errc{} && read.ptr == end && first <= last,
                "--layers must look like 11-18 or 0,3,5-7, but is '", text, "'");
    for (hx::Index layer = first; layer <= last; ++layer) layers.push_back(layer);
  }
  return layers;
}

inline void add_job_flags(CLI::App& app, hx::JobOptions& options, bool& exact) {
  app.add_option_function<hx::Index>(
         "--stream-mib",
         [&](hx::Index mib) { options.memory = static_cast<double>(mib) * (1 << 20); },
         "Hidden states beyond this go to disk (an eighth of the memory)")
      ->check(CLI::NonNegativeNumber);
  app.add_flag("--exact", exact, "Do not round the factors of large fp32 products");
}

/// In windows that suit the model.
inline hx::HostIds read_ids_for(const std::string& model, const std::string& file) {
  return hx::read_ids<hx::EigenCpu>(file, hx::read_decoder_options(model));
}

/// One bar for the whole job, with the notes above it. A signal stops the job.
inline hx::JobCallbacks shown_job(const CLI::App& app, const char* label) {
  constexpr hx::Index parts = 100'000;
  const auto progress = std::make_shared<Progress>(label, parts, 0);
  return {.on_note = [progress, &app](const auto& text) { progress->say(with_flags(app, text)); },
          .on_progress =
              [progress](const std::string& stage, double share) {
                progress->update(static_cast<hx::Index>(share * parts), stage);
              },
          .should_stop = should_stop};
}

inline void print_result(const hx::ModelResult& result, const std::filesystem::path& out) {
  std::cout << "Wrote " << out.string() << ".\n"
            << hx::summary_of(result) << "\nReport: " << (out / "report.html").string() << '\n';
}

}  // namespace example
