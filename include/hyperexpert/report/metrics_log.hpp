#pragma once

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "hyperexpert/io/atomic_file.hpp"
#include "hyperexpert/report/chart.hpp"

namespace hyperexpert {

/// A line of a metrics file, such as {{"event", "train"}, {"step", 10}, {"loss", 0.5}}.
using Record = nlohmann::ordered_json;

/// A number that was not finite is null in the file, and comes back as NaN.
inline double number_of(const Record& value) {
  return value.is_number() ? value.get<double>() : std::nan("");
}

/// The whole lines of a metrics file: a killed run may leave half of one. None if there is no file.
inline std::vector<Record> read_metrics(const std::filesystem::path& path) {
  std::vector<Record> records;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    Record record = Record::parse(line, nullptr, false);
    if (record.is_object()) records.push_back(std::move(record));
  }
  return records;
}

/// (step, value) for each record that has a number at the JSON pointer, such as "/loss".
inline std::vector<Point> curve(const std::vector<Record>& records, const std::string& pointer) {
  const Record::json_pointer place(pointer);
  std::vector<Point> points;
  for (const Record& record : records) {
    if (record.contains("step") && record.contains(place)) {
      points.push_back({number_of(record.at("step")), number_of(record.at(place))});
    }
  }
  return points;
}

/// Writes a JSON object to a line. Each is valid JSON, whatever bytes and numbers it holds.
class MetricsLog {
 public:
  /// Writes no file, as befits all but one of several processes.
  MetricsLog() = default;

  /// Starts the file afresh or, to resume, keeps its lines whose "step" is at most `resumed_step`.
  explicit MetricsLog(std::filesystem::path path, Index resumed_step = 0) : path_(std::move(path)) {
    if (resumed_step > 0) records_ = read_metrics(path_);
    std::erase_if(records_, [&](const Record& record) {
      return !record.contains("step") ||
             number_of(record.at("step")) > static_cast<double>(resumed_step);
    });
    std::string kept;
    for (const Record& record : records_) kept += line(record);
    detail::write_file(path_, kept);
  }

  void write(const Record& record) {
    records_.push_back(record);
    if (path_.empty()) return;
    std::ofstream file(path_, std::ios::app);
    file << line(record) << std::flush;
    require(file.good(), "cannot write ", path_.string(), ": ",
            std::generic_category().message(errno));
  }

  /// All so far, those from before a resume included.
  const std::vector<Record>& records() const { return records_; }

 private:
  static std::string line(const Record& record) {
    return record.dump(-1, ' ', false, Record::error_handler_t::replace) + '\n';
  }

  std::filesystem::path path_;
  std::vector<Record> records_;
};

}  // namespace hyperexpert
