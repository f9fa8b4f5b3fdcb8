#pragma once

// What a job over a model's folder has done, as a record, in words and as a page.

#include <string>
#include <vector>

#include "hyperexpert/report/metrics_log.hpp"
#include "hyperexpert/report/report.hpp"

namespace hyperexpert {

/// A block that was replaced. The KLs are predicted, on held-out rows, and include what the layers
/// before it lost.
struct LayerResult {
  Index layer = 0;
  Index parameters = 0;
  Index teacher_parameters = 0;
  double kl = 0;
  double kl_without = 0;  // with no block at all
};

struct ModelResult {
  /// Measured on the held-out sequences, in nats.
  double kl = 0;
  double kl_without = 0;  // with no blocks at all in the students' places
  Index parameters = 0;
  Index teacher_parameters = 0;
  Index tokens = 0;  // that were fitted on
  Index held_out_tokens = 0;
  std::vector<LayerResult> layers{};

  /// Whether the students are better than no blocks.
  bool helps() const { return kl < kl_without; }
};

inline void to_json(Record& record, const LayerResult& result) {
  record = {{"layer", result.layer},
            {"parameters", result.parameters},
            {"teacher_parameters", result.teacher_parameters},
            {"kl", result.kl},
            {"kl_without", result.kl_without}};
}

inline void from_json(const Record& record, LayerResult& result) {
  result = {record.at("layer"), record.at("parameters"), record.at("teacher_parameters"),
            number_of(record.at("kl")), number_of(record.at("kl_without"))};
}

inline void to_json(Record& record, const ModelResult& result) {
  record = {{"kl", result.kl},
            {"kl_without", result.kl_without},
            {"parameters", result.parameters},
            {"teacher_parameters", result.teacher_parameters},
            {"tokens", result.tokens},
            {"held_out_tokens", result.held_out_tokens},
            {"layers", result.layers}};
}

inline void from_json(const Record& record, ModelResult& result) {
  result = {number_of(record.at("kl")),
            number_of(record.at("kl_without")),
            record.at("parameters"),
            record.at("teacher_parameters"),
            record.at("tokens"),
            record.at("held_out_tokens"),
            record.at("layers").get<std::vector<LayerResult>>()};
}

/// A few sentences, one to a line.
HX_COLD std::string summary_of(const ModelResult& result) {
  std::string text = detail::concat(
      "The model has ", format_count(result.parameters), " of its teacher's ",
      format_count(result.teacher_parameters), " parameters, and was fitted on ",
      format_count(result.tokens), " tokens.\nOn ", format_count(result.held_out_tokens),
      " held-out tokens of the same kind, its KL to the teacher is ", format_number(result.kl),
      " nats; with those blocks removed it is ", format_number(result.kl_without),
      ". Other text costs more.");
  if (result.helps()) return text;
  return text + "\nThe new blocks are no better than no blocks. They need more text and training.";
}

namespace detail {

HX_COLD std::string summary_of(const LayerResult& result) {
  return concat("layer ", result.layer, ": predicted KL ", format_number(result.kl), ", and ",
                format_number(result.kl_without), " with no block",
                result.kl < result.kl_without ? "" : ", so this one is no better than none");
}

HX_COLD Report model_report(const std::string& program, const ModelResult& result) {
  Report report("hyperexpert " + program);
  report.paragraph(summary_of(result));
  report.table({"Model", "Held-out KL"},
               {{"with the new blocks", format_number(result.kl)},
                {"with those removed", format_number(result.kl_without)}});
  report.heading("Layers");
  report.paragraph(
      "A predicted KL is the mean of ½ eᵀ M e over held-out tokens, where e is the error of the "
      "block's output and M its sensitivity. It includes what the layers before have lost, so the "
      "figures do not add up. Compare each with that of no block.");
  std::vector<Report::Row> rows;
  Chart chart{"Predicted KL", "layer", "nats", {{"new block"}, {"no block", {}, true}}, true};
  for (const LayerResult& one : result.layers) {
    rows.push_back({std::to_string(one.layer), format_count(one.teacher_parameters),
                    format_count(one.parameters), format_number(one.kl),
                    format_number(one.kl_without), one.kl < one.kl_without ? "yes" : "no"});
    chart.series[0].points.push_back({static_cast<double>(one.layer), one.kl});
    chart.series[1].points.push_back({static_cast<double>(one.layer), one.kl_without});
  }
  report.chart(chart);
  report.table({"Layer", "Teacher's parameters", "Parameters", "Predicted KL", "With no block",
                "Better than none"},
               rows);
  return report;
}

}  // namespace detail
}  // namespace hyperexpert
