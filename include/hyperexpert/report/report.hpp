#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/io/atomic_file.hpp"
#include "hyperexpert/report/chart.hpp"

namespace hyperexpert {
namespace detail {

inline constexpr std::string_view report_style = R"css(
:root { color-scheme: light dark; --page: #fff; --panel: #f6f7f9; --ink: #1c2330; --soft: #5b6575;
  --rule: #dfe3e9; }
.s0 { color: #2563eb } .s1 { color: #ea580c } .s2 { color: #059669 } .s3 { color: #c026d3 }
.s4 { color: #a16207 } .s5 { color: #0891b2 } .s6 { color: #e11d48 } .s7 { color: #64748b }
@media (prefers-color-scheme: dark) {
  :root { --page: #12161d; --panel: #1a202a; --ink: #e4e8ee; --soft: #9aa5b5; --rule: #2c3542; }
  .s0 { color: #60a5fa } .s1 { color: #fb923c } .s2 { color: #34d399 } .s3 { color: #e879f9 }
  .s4 { color: #facc15 } .s5 { color: #22d3ee } .s6 { color: #fb7185 } .s7 { color: #94a3b8 }
}
body { background: var(--page); color: var(--ink); font: 15px/1.55 system-ui, sans-serif;
  max-width: 68rem; margin: 2.5rem auto; padding: 0 1.25rem; overflow-wrap: break-word; }
h1 { font-size: 1.75rem; letter-spacing: -.02em; margin: 0 0 .5rem; }
h2 { font-size: 1.2rem; margin: 2.25rem 0 .75rem; }
p { color: var(--soft); max-width: 48rem; }
.table { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .4rem .9rem; text-align: right; border-bottom: 1px solid var(--rule); }
th { color: var(--soft); font-weight: 600; font-size: .85rem; vertical-align: bottom; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
pre, figure { background: var(--panel); border: 1px solid var(--rule); border-radius: 8px;
  padding: .9rem 1rem; box-sizing: border-box; }
pre { white-space: pre-wrap; font: 13px/1.5 ui-monospace, monospace; }
figure { display: inline-block; vertical-align: top; width: min(100%, 33rem); margin: .4rem .4rem .4rem 0; }
figcaption { font-weight: 600; margin-bottom: .5rem; }
svg { width: 100%; display: block; }
svg text { fill: var(--soft); font-size: 13px; }
.grid { stroke: var(--rule); } .axis { stroke: var(--soft); fill: none; }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; }
circle { fill: currentColor; }
.dashed polyline { stroke-dasharray: 6 5; stroke-width: 1.5; }
figure ul { display: flex; flex-wrap: wrap; gap: .1rem 1.1rem; list-style: none; margin: .4rem 0 0;
  padding: 0; font-size: .85rem; }
figure i { display: inline-block; width: 1.2rem; margin-right: .4rem; vertical-align: middle;
  border-top: 2px solid; }
figure i.dashed { border-top-style: dashed; }
)css";

}  // namespace detail

/// One HTML page that needs no other file and runs no script. All that it is given stays text.
class Report {
 public:
  using Row = std::vector<std::string>;

  explicit Report(std::string_view title) : title_(detail::escape_html(title)) {}

  void heading(std::string_view text) { body_ += element("h2", text) + '\n'; }
  void paragraph(std::string_view text) { body_ += element("p", text) + '\n'; }

  /// Keeps spaces and line breaks. A browser drops a line break that directly follows the tag.
  void preformatted(std::string_view text) {
    body_ += "<pre>\n" + detail::escape_html(text) + "</pre>\n";
  }

  /// The first column is set left, and the others right.
  void table(const Row& header, const std::vector<Row>& rows) {
    body_ += "<div class=\"table\"><table>\n" + table_row("th", header);
    for (const Row& row : rows) body_ += table_row("td", row);
    body_ += "</table></div>\n";
  }

  /// Charts that follow each other stand side by side, where there is room.
  void chart(const Chart& chart) { body_ += detail::ChartDrawing(chart).html(); }

  std::string html() const {
    return detail::concat(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\"/>\n",
        R"(<meta name="viewport" content="width=device-width, initial-scale=1"/>)", "\n<title>",
        title_, "</title>\n<style>", detail::report_style, "</style>\n</head>\n<body>\n<h1>",
        title_, "</h1>\n", body_, "</body>\n</html>\n");
  }

  /// Atomic.
  void write(const std::filesystem::path& path) const { detail::write_file(path, html()); }

 private:
  static std::string element(const char* tag, std::string_view text) {
    return detail::concat('<', tag, '>', detail::escape_html(text), "</", tag, '>');
  }

  static std::string table_row(const char* tag, const Row& cells) {
    std::string row = "<tr>";
    for (const std::string& cell : cells) row += element(tag, cell);
    return row + "</tr>\n";
  }

  std::string title_;
  std::string body_;
};

}  // namespace hyperexpert
