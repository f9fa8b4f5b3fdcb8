#pragma once

// What a finished distillation says: a table, and pages with its curves.

#include <algorithm>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/data/layer_folders.hpp"
#include "hyperexpert/report/metrics_log.hpp"
#include "hyperexpert/report/report.hpp"

namespace hyperexpert {

/// A finished layer's metrics.jsonl.
struct DistilledLayer {
  std::string name;             // "layer_N", or empty for a single cache
  std::vector<Record> records;  // the lines before the last
  Record result;                // the last
};

/// The finished layers in a folder that distill wrote, whichever run wrote them.
inline std::vector<DistilledLayer> read_distilled(const std::filesystem::path& out) {
  std::vector<DistilledLayer> layers;
  for (const std::string& name : detail::layer_names(out)) {
    std::vector<Record> records = read_metrics(detail::layer_path(out, name) / "metrics.jsonl");
    if (records.empty() || !records.back().contains("held_out_rows")) continue;
    Record result = std::move(records.back());
    records.pop_back();
    layers.push_back({name, std::move(records), std::move(result)});
  }
  return layers;
}

namespace detail {

inline constexpr const char* errors_explained =
    "Errors are on held-out tokens. relMSE is Σ‖ŷ−y‖²/Σ‖y‖², which the residual flatters. "
    "Pooled is Σ‖ŷ−y‖²/Σ‖y−x‖², relative to the block's change, and median is the median of "
    "that ratio over tokens: 1 is no better than removing the block.";

inline Report::Row error_row(const std::string& name, const Record& model) {
  std::string sizes = model.value("form", model.value("kind", ""));
  for (const char* size : {"c", "r", "b", "top_k"}) {
    if (model.contains(size)) sizes += concat(sizes.empty() ? "" : " ", size, '=', model.at(size));
  }
  Report::Row row{name, sizes, format_count(model.value("parameters", Index{0}))};
  for (const char* error : {"rel_mse", "pooled", "median"}) {
    row.push_back(format_number(number_of(model.at(error))));
  }
  return row;
}

/// One error of every student over the steps, beside the linear map's.
inline Chart held_out_chart(const DistilledLayer& layer, const std::string& error) {
  Chart chart{"Held-out error, " + error, "step", "relative to y − x", {}, true};
  const Record models = layer.result.value("sweep", layer.result);
  for (const auto& model : models.items()) {
    const bool is_gated_mlp =
        model.value().is_object() && model.value().value("kind", "") == "gated";
    const std::string logged = (is_gated_mlp ? "/gated_" : "/") + model.key();
    const std::vector<Point> points = curve(layer.records, concat(logged, '/', error));
    if (!points.empty()) chart.series.push_back({model.key(), points});
  }
  const double linear = number_of(layer.result.at("linear").at(error));
  const double steps = number_of(layer.records.back().at("step"));
  chart.series.push_back({"linear map", {{0, linear}, {steps, linear}}, true});
  return chart;
}

inline Chart size_chart(const Record& sweep) {
  Chart chart{"Error against size", "parameters", "median, relative to y − x", {}, true, true};
  for (const char* kind : {"expert", "dense"}) {
    std::vector<Point> points;
    for (const auto& model : sweep.items()) {
      if (!model.key().starts_with(kind)) continue;
      points.push_back(
          {number_of(model.value().at("parameters")), number_of(model.value().at("median"))});
    }
    std::sort(points.begin(), points.end(), [](Point a, Point b) { return a.x < b.x; });
    if (!points.empty()) chart.series.push_back({kind, points});
  }
  return chart;
}

inline void add_settings(Report& report, const Record& settings) {
  std::vector<Report::Row> rows;
  for (const auto& setting : settings.items()) {
    rows.push_back({setting.key(), setting.value().get<std::string>()});
  }
  report.heading("Settings");
  report.table({"setting", "value"}, rows);
}

}  // namespace detail

inline Report::Row error_table_header() {
  return {"model", "sizes", "parameters", "relMSE", "pooled", "median"};
}

/// A row for each model of the layer: those trained, the linear map and the identity.
inline std::vector<Report::Row> error_table(const DistilledLayer& layer) {
  std::vector<Report::Row> rows;
  const auto add = [&](const Record& models, const std::string& key, const char* name) {
    if (models.contains(key)) rows.push_back(detail::error_row(name, models.at(key)));
  };
  add(layer.result, "expert", layer.result.contains("sweep") ? "expert (best)" : "expert");
  const Record sweep = layer.result.value("sweep", Record::object());
  for (const auto& model : sweep.items()) {
    add(sweep, model.key(), model.key().starts_with("dense") ? "dense MLP" : "expert");
  }
  if (sweep.empty()) add(layer.result, "dense", "dense MLP");
  add(layer.result, "linear", "linear map");
  add(layer.result, "identity", "identity");
  return rows;
}

/// A sentence on what a top-k expert reads and leaves unused, or nothing for any other.
inline std::string top_k_note(const DistilledLayer& layer) {
  const Record& expert = layer.result.at("expert");
  if (!expert.contains("top_k")) return "";
  return detail::concat("A token reads ",
                        format_count(expert.at("parameters_per_token").get<Index>()),
                        " of the expert's parameters. Of its ", expert.at("c"), " codes, ",
                        expert.at("unused_codes"), " were never chosen by a held-out token.");
}

/// Appends a layer's table and curves.
inline void add_layer(Report& report, const DistilledLayer& layer) {
  report.table(error_table_header(), error_table(layer));
  if (const std::string note = top_k_note(layer); !note.empty()) report.paragraph(note);
  const auto skipped =
      std::count_if(layer.records.begin(), layer.records.end(),
                    [](const Record& r) { return r.value("event", "") == "skipped"; });
  if (skipped > 0) {
    report.paragraph(format_count(skipped) +
                     " steps were skipped: their gradients were not finite.");
  }
  if (layer.result.contains("sweep")) report.chart(detail::size_chart(layer.result.at("sweep")));
  report.chart(detail::held_out_chart(layer, "median"));
  report.chart({"Training loss",
                "step",
                "relative to the identity's",
                {{layer.result.contains("sweep") ? "the first expert" : "expert",
                  curve(layer.records, "/loss")}},
                true});
}

/// Appends a table and charts that compare the layers.
inline void add_overview(Report& report, const std::vector<DistilledLayer>& layers) {
  Report::Row header = error_table_header();
  header.front() = "layer";
  std::vector<Report::Row> rows(layers.size());
  Chart by_layer{"Held-out error by layer", "layer", "median, relative to y − x", {}, true};
  Chart by_step{"Held-out error, median", "step", "relative to y − x", {}, true};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    rows[i] = detail::error_row(layers[i].name, layers[i].result.at("expert"));
    const std::vector<Point> points = curve(layers[i].records, "/expert/median");
    if (!points.empty()) by_step.series.push_back({layers[i].name, points});
  }
  for (const auto& [key, name] :
       {std::pair{"expert", "expert"}, {"dense", "dense MLP"}, {"linear", "linear map"}}) {
    Series series{name};
    for (const DistilledLayer& layer : layers) {
      const double number = layer.name.empty() ? 0 : std::stod(layer.name.substr(6));
      const bool has = layer.result.contains(key);
      series.points.push_back({number, has ? number_of(layer.result.at(key).at("median")) : NAN});
    }
    const auto missing = [](const Point& point) { return std::isnan(point.y); };
    if (std::all_of(series.points.begin(), series.points.end(), missing)) continue;
    by_layer.series.push_back(series);
    if (series.name == "expert") continue;
    header.push_back(series.name + ", median");
    for (std::size_t i = 0; i < rows.size(); ++i)
      rows[i].push_back(format_number(series.points[i].y));
  }
  report.paragraph(detail::errors_explained);
  report.table(header, rows);
  report.chart(by_layer);
  if (!by_step.series.empty()) report.chart(by_step);
}

namespace detail {

inline Report layer_report(const DistilledLayer& layer) {
  Report report(layer.name.empty() ? "Distilled expert" : "Distilled expert: " + layer.name);
  report.paragraph(errors_explained);
  add_layer(report, layer);
  report.chart(held_out_chart(layer, "pooled"));
  add_settings(report, layer.result.at("settings"));
  return report;
}

inline Report job_report(const std::vector<DistilledLayer>& layers) {
  Index parameters = 0;
  for (const auto& layer : layers)
    parameters += layer.result.at("expert").value("parameters", Index{0});
  Report report("Distilled experts");
  report.paragraph(concat(layers.size(), layers.size() == 1 ? " layer" : " layers", ", with ",
                          format_count(parameters), " parameters in all."));
  add_overview(report, layers);
  for (const DistilledLayer& layer : layers) {
    report.heading(layer.name);
    add_layer(report, layer);
  }
  return report;
}

}  // namespace detail
}  // namespace hyperexpert
