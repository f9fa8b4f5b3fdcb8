#pragma once

// What a job over a model's folder will take, from the files' headers and one timed product.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <string>

#include "hyperexpert/core/factories.hpp"
#include "hyperexpert/train/output_folder.hpp"

namespace hyperexpert::detail {

/// "1.5 GB"
HX_COLD std::string format_bytes(double bytes) {
  for (const char* unit : {"bytes", "kB", "MB", "GB"}) {
    if (bytes < 999.5) return concat(format_number(bytes, 3), ' ', unit);
    bytes /= 1000;
  }
  return concat(format_number(bytes, bytes < 999.5 ? 3 : 6), " TB");
}

/// "about 3.5 hours"
HX_COLD std::string format_duration(double seconds) {
  if (seconds < 60) return "under a minute";
  if (seconds < 90) return "about a minute";
  if (seconds < 5400) return concat("about ", std::llround(seconds / 60), " minutes");
  const bool is_days = seconds > 48 * 3600;
  return concat("about ", std::round(seconds / (is_days ? 8640 : 360)) / 10,
                is_days ? " days" : " hours");
}

/// Multiply-adds a second, in a product like those of a model of width d.
template <class B, class T>
double product_rate(Index d) {
  using Clock = std::chrono::steady_clock;
  const Index n = std::min<Index>(d, B::is_host ? 1024 : 4096);
  const Tensor<B, T> factor = full<B, T>({n, n}, 1);
  auto result = Tensor<B, T>::uninitialized({n, n});
  double least = HUGE_VAL;
  for (int run = 0; run < 4; ++run) {
    const auto start = Clock::now();
    multiply_matrices<B>(Product<T>{n, n, n, matrix(factor.data(), n), transposed(factor.data(), n),
                                    result.mutable_data(), n});
    B::synchronize();
    least = std::min(least, std::chrono::duration<double>(Clock::now() - start).count());
  }
  return static_cast<double>(n * n * n) / std::max(least, 1e-9);
}

/// Of what is left to do. Sizes are in bytes.
struct JobPlan {
  static constexpr double share_in_products = 0.7;  // of the time
  static constexpr double disk_rate = 1e9;          // bytes a second

  Index parameters = 0;
  Index teacher_parameters = 0;
  double model = 0;          // the files of the result
  double device_memory = 0;  // at the peak
  double host_memory = 0;    // beside that
  double streams = 0;
  bool streams_in_memory = true;
  double disk = 0;     // for all processes
  double traffic = 0;  // to and from the disk
  double multiply_adds = 0;

  template <class B>
  void require_room(const std::filesystem::path& out) const {
    require_disk(out, "the model and its work files, with this many tokens,", disk, "piece_");
    require_memory<B>("this job, with one layer at a time,",
                      device_memory + (B::is_host ? host_memory : 0));
    require_memory<EigenCpu>("this job, with one layer at a time,", host_memory);
  }

  template <class B>
  std::string describe(const std::filesystem::path& out, double rate) const {
    const auto of = [](double needed, std::size_t total) {
      return concat("about ", format_bytes(needed), " of ",
                    format_bytes(static_cast<double>(total)));
    };
    const std::string memory =
        B::is_host ? of(device_memory + host_memory, B::total_memory())
                   : concat(of(device_memory, B::total_memory()), " on the GPU, and ",
                            of(host_memory, EigenCpu::total_memory()), " on the host");
    return concat("size: ", format_count(parameters), " of ", format_count(teacher_parameters),
                  " parameters, ", format_bytes(model), "\nmemory: ", memory,
                  "\ndisk: ", format_bytes(disk), " needed, ", format_bytes(free_bytes(out)),
                  " free; the hidden states take ", format_bytes(streams),
                  streams_in_memory ? " in memory" : " of that", "\ntime: ",
                  format_duration(multiply_adds / rate / share_in_products + traffic / disk_rate));
  }
};

}  // namespace hyperexpert::detail
