#pragma once

#include <hyperexpert/report/metrics_log.hpp>
#include <hyperexpert/report/report.hpp>
#include <string>
#include <vector>

#include "program.hpp"

namespace example {

/// A language model's losses and expert loads, from the records that train_lm logs.
inline void add_training_charts(hx::Report& report, const std::vector<hx::Record>& records) {
  report.chart({.title = "Cross-entropy",
                .x_label = "step",
                .y_label = "nats per byte",
                .series = {{"training", hx::curve(records, "/cross_entropy")},
                           {"held out", hx::curve(records, "/held_out")}}});
  report.chart({.title = "Router loss",
                .x_label = "step",
                .y_label = "loss",
                .series = {{"all layers", hx::curve(records, "/router_loss")}}});
  for (int layer = 0;; ++layer) {
    hx::Chart chart{.title = "Expert loads in layer " + std::to_string(layer),
                    .x_label = "step",
                    .y_label = "tokens in a step"};
    for (int expert = 0;; ++expert) {
      auto points =
          hx::curve(records, "/loads/" + std::to_string(layer) + "/" + std::to_string(expert));
      if (points.empty()) break;
      chart.series.push_back({"expert " + std::to_string(expert), std::move(points)});
    }
    if (chart.series.empty()) return;
    report.chart(chart);
  }
}

}  // namespace example
