// Measures what replacing a MicroDeepSeek's blocks costs, on the held-out tenth of a text.

#include <hyperexpert/report/summary.hpp>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "common/model_folder.hpp"
#include "common/training_charts.hpp"

namespace {

struct Settings {
  std::string model;
  std::string text;
  std::string experts;
  std::string report;
};

/// Prints each row as it is measured. The first is the teacher's.
class Table {
 public:
  const hx::Report::Row header{"model", "cross-entropy", "change", "stored parameters",
                               "parameters per token"};
  std::vector<hx::Report::Row> rows;

  template <class Model>
  void add(const std::string& name, const Model& model, const example::Text& text) {
    const double cross_entropy = text.score(model, "the row '" + name + "'");
    if (rows.empty()) {
      teacher_ = cross_entropy;
      print(header);
    }
    print(rows.emplace_back(hx::Report::Row{name, decimals(cross_entropy, std::noshowpos),
                                            decimals(cross_entropy - teacher_, std::showpos),
                                            hx::format_count(model.footprint()),
                                            hx::format_count(model.footprint_per_token())}));
  }

 private:
  static std::string decimals(double value, std::ios_base& (*sign)(std::ios_base&)) {
    return (std::ostringstream() << sign << std::fixed << std::setprecision(4) << value).str();
  }

  void print(const hx::Report::Row& row) const {
    std::cout << std::left << std::setw(17) << row[0] << std::right;
    for (std::size_t i = 1; i < row.size(); ++i)
      std::cout << std::setw(static_cast<int>(header[i].size()) + 2) << row[i];
    std::cout << '\n' << std::flush;
  }

  double teacher_ = 0;
};

/// How the model goes on from the first bytes of the held-out text.
template <class Model>
void add_sample(hx::Report& report, const std::string& title, const Model& model,
                const example::Text& text) {
  hx::Rng rng;
  const auto tokens = model.generate(example::to_tokens(text.held_out().substr(0, 32)),
                                     {.max_new_tokens = 240, .temperature = 0.8}, rng);
  report.heading(title);
  report.preformatted(std::string(tokens.begin(), tokens.end()));
}

template <class B, class T>
void evaluate(const Settings& settings) {
  if (!settings.report.empty()) {
    const auto folder = std::filesystem::absolute(settings.report).parent_path();
    hx::require(is_directory(folder), "--report: there is no folder ", folder.string());
    hx::require(settings.report.ends_with(".html") || !std::filesystem::exists(settings.report),
                "--report: ", settings.report, " exists and is no .html page; name another file");
  }
  const auto load = [&] { return example::load_teacher<B, T>(settings.model); };
  const auto teacher = load();
  const example::Text text(settings.text, teacher.options().block_size);
  const bool has_experts = !settings.experts.empty();
  // Loaded first, so that experts that do not fit are refused before any work.
  auto student =
      has_experts ? example::load_spliced<B, T>(settings.model, settings.experts) : load();

  Table table;
  table.add("teacher", teacher, text);
  if (has_experts) {
    for (const auto& [layer, file] : hx::expert_files(settings.experts)) {
      auto model = load();
      example::splice_file(model, layer, file);
      table.add("block " + std::to_string(layer) + " replaced", model, text);
    }
    table.add("all replaced", student, text);
  }
  auto hollow = load();
  for (std::size_t layer = 0; layer < hollow.blocks.size(); ++layer) {
    if (!has_experts || student.blocks[layer].expert) hollow.blocks[layer].remove_feed_forward();
  }
  table.add("blocks removed", hollow, text);
  if (settings.report.empty()) return;

  hx::Report report("Distilling MicroDeepSeek on " +
                    std::filesystem::path(settings.text).filename().string());
  report.table(table.header, table.rows);
  add_sample(report, "A sample from the teacher", teacher, text);
  if (has_experts) add_sample(report, "A sample with the experts", student, text);
  report.heading("Training the teacher");
  example::add_training_charts(
      report, hx::read_metrics(std::filesystem::path(settings.model) / "metrics.jsonl"));
  if (has_experts) {
    report.heading("Distilling its blocks");
    hx::add_overview(report, hx::read_distilled(settings.experts));
  }
  report.write(settings.report);
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Prints cross-entropy and parameter counts, with and without the experts.");
  Settings settings;
  example::Target target;
  app.add_option("--model", settings.model, "A folder from train_lm")->required();
  app.add_option("--text", settings.text, "A file, whose last tenth is scored")->required();
  app.add_option("--experts", settings.experts, "A folder from distill");
  app.add_option("--report", settings.report,
                 "Also write a page with the table, samples and all training curves");
  target.add_device_flag(app);
  return example::run(app, argc, argv, [&] {
    target.on_device([&]<class B, class T>() { evaluate<B, T>(settings); });
  });
}
