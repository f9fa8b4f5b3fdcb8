#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <hyperexpert/report/markup.hpp>
#include <hyperexpert/train/loop.hpp>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "program.hpp"

namespace example {

/// Shows how far a loop is: a bar on a terminal, and a plain line every tenth of the way (or every
/// minute) on a pipe. Where steps have no tokens, it shows a percentage.
class Progress {
 public:
  Progress(std::string label, hx::Index steps, hx::Index tokens_per_step, hx::Index first_step = 0)
      : label_(std::move(label)),
        steps_(steps),
        tokens_(tokens_per_step),
        first_(first_step),
        last_(first_step) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { end_line(); }

  /// `step` steps are done. The note is a few words, such as "loss 1.84".
  void update(hx::Index step, const std::string& note) {
    const double now = std::chrono::duration<double>(Clock::now() - start_).count();
    const bool tenth = step * 10 / steps_ != std::exchange(last_, step) * 10 / steps_;
    if (!tenth && now - shown_ < (terminal_ ? 0.1 : 60)) return;
    shown_ = now;
    const double pace = now / static_cast<double>(std::max<hx::Index>(step - first_, 1));
    const bool done = step == steps_;
    std::cout << (terminal_ ? "\r" : "") << label_ << ' ' << (terminal_ ? bar(step) + ' ' : "");
    if (tokens_ > 0) {
      std::cout << (terminal_ ? "" : "step ") << step << '/' << steps_ << "  " << note << "  "
                << hx::format_count(std::llround(static_cast<double>(tokens_) / pace))
                << " tokens/s  ";
    } else {
      std::cout << step * 100 / steps_ << "%  " << note << "  ";
    }
    if (step > first_) {
      std::cout << clock_time(done ? now : pace * static_cast<double>(steps_ - step))
                << (done ? "" : " left");
    }
    std::cout << (terminal_ ? "\033[K" : "\n") << std::flush;
    open_ = terminal_;
    if (done) end_line();
  }

  /// A line of its own, above the bar.
  void say(const std::string& text) {
    std::cout << (std::exchange(open_, false) ? "\r\033[K" : "") << text << '\n' << std::flush;
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::string bar(hx::Index step) const {
    constexpr hx::Index width = 14;  // so that the line fits 80 columns
    std::string cells;
    for (hx::Index i = 0; i < width; ++i) cells += i < step * width / steps_ ? "█" : "░";
    return cells;
  }

  static std::string clock_time(double seconds) {
    const long long whole = std::llround(seconds);
    const auto two_digits = [](long long n) { return (n < 10 ? ":0" : ":") + std::to_string(n); };
    if (whole < 3600) return std::to_string(whole / 60) + two_digits(whole % 60);
    return std::to_string(whole / 3600) + two_digits(whole / 60 % 60) + two_digits(whole % 60);
  }

  void end_line() {
    if (std::exchange(open_, false)) std::cout << '\n' << std::flush;
  }

  std::string label_;
  hx::Index steps_;
  hx::Index tokens_;
  hx::Index first_;
  hx::Index last_;
  Clock::time_point start_ = Clock::now();
  double shown_ = 0;
  // mpirun gives its ranks a terminal even where its own output goes to a file.
  bool terminal_ = isatty(STDOUT_FILENO) != 0 && std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr;
  bool open_ = false;  // whether the cursor stands after a bar
};

/// Callbacks that show a loop's progress and notes. `measure` is what the loss is called.
inline hx::TrainCallbacks shown_progress(const CLI::App& app, hx::Index tokens_per_step,
                                         const std::string& measure = "loss") {
  const auto progress = std::make_shared<std::optional<Progress>>();
  return {
      .on_start = [=](const std::string& label, hx::Index step,
                      hx::Index steps) { progress->emplace(label, steps, tokens_per_step, step); },
      .on_step =
          [=](hx::Index step, double loss) {
            (*progress)->update(step, measure + ' ' + hx::format_number(loss, 3));
          },
      .on_note =
          [progress, &app](const std::string& text) {
            const std::string note = with_flags(app, text);
            *progress ? (*progress)->say(note) : void(std::cout << note << '\n');
          }};
}

}  // namespace example
