#pragma once

// What the training programs share: the flags of a run folder, and the signals that stop a run.

#include <atomic>
#include <csignal>
#include <hyperexpert/train/run_folder.hpp>

#include "program.hpp"

namespace example {

inline void add_run_flags(CLI::App& app, hx::RunOptions& options) {
  app.add_option("--checkpoint-every", options.checkpoint_every,
                 "Steps between checkpoints; 0 saves one only on SIGINT or SIGTERM")
      ->capture_default_str();
  app.add_flag("--resume", options.resume, "Go on from the checkpoint, if there is one");
  app.add_flag("--overwrite", options.overwrite, "Start over in a folder that holds a run");
}

/// Set by SIGINT and SIGTERM, after catch_stop_signals(). The loop then saves and stops.
inline std::atomic<bool> stop_requested{false};

inline bool should_stop() { return stop_requested; }

inline void catch_stop_signals() {
  for (const int signal : {SIGINT, SIGTERM}) {
    std::signal(signal, [](int /*signal*/) { stop_requested = true; });
  }
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file sizes becomes an error that names the file
}

}  // namespace example
