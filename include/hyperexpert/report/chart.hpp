#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "hyperexpert/report/markup.hpp"

namespace hyperexpert {

struct Point {
  double x = 0;
  double y = 0;
};

/// A line. Points that are not finite, or not positive on a log scale, are left out.
struct Series {
  std::string name{};
  std::vector<Point> points{};
  bool dashed = false;
};

struct Chart {
  std::string title{};
  std::string x_label{};
  std::string y_label{};
  std::vector<Series> series{};
  bool log_y = false;
  bool log_x = false;
};

namespace detail {

/// Maps values to the pixels from `first` to `last`.
class Axis {
 public:
  Axis(bool log, double first, double last) : log_(log), first_(first), last_(last) {}

  bool shows(double value) const { return std::abs(value) < 1e300 && (!log_ || value > 1e-300); }

  void include(double value) {
    whole_ = whole_ && value == std::round(value);
    low_ = std::min(low_, warp(value));
    high_ = std::max(high_, warp(value));
  }

  /// Call it after the last include(). The margin is a fraction of the range.
  void widen(double margin) {
    if (low_ > high_) low_ = high_ = 1;
    const double size = std::max({std::abs(low_), std::abs(high_), 1e-30});
    const double room = high_ - low_ > 1e-4 * size ? margin * (high_ - low_)
                        : size > 1e-30             ? size / 10
                                                   : 1;
    low_ -= room;
    high_ += room;
  }

  double pixel(double value) const {
    return std::lerp(first_, last_, (warp(value) - low_) / (high_ - low_));
  }

  /// A handful of round values inside the range.
  std::vector<double> ticks() const {
    if (!log_) return even_ticks(low_, high_);
    if (high_ - low_ < 1) return even_ticks(std::pow(10, low_), std::pow(10, high_));
    std::vector<double> ticks;
    const auto stride = static_cast<int>(std::ceil((high_ - low_) / 7));
    for (auto power = static_cast<int>(std::floor(low_)); power <= high_; power += stride) {
      for (const double digit : {1, 2, 5}) {
        const double at = power + std::log10(digit);
        const bool wanted = digit == 1 || high_ - low_ < 2.5;
        if (wanted && low_ <= at && at <= high_) ticks.push_back(digit * std::pow(10, power));
      }
    }
    return ticks;
  }

 private:
  double warp(double value) const { return log_ ? std::log10(value) : value; }

  std::vector<double> even_ticks(double low, double high) const {
    const double least = (high - low) / 7;
    const double unit = std::pow(10, std::floor(std::log10(least)));
    const double round = unit * (least <= 2 * unit ? 2 : least <= 5 * unit ? 5 : 10);
    const double step = whole_ ? std::max(round, 1.0) : round;
    std::vector<double> ticks;
    for (int i = 0; i < 8; ++i) {
      const double tick = (std::ceil(low / step) + i) * step;
      if (tick <= high) ticks.push_back(tick);
    }
    return ticks;
  }

  bool log_;
  double first_;
  double last_;
  bool whole_ = true;  // there is no layer 1.5
  double low_ = HUGE_VAL;
  double high_ = -HUGE_VAL;
};

inline std::string tick_label(double value) {
  if (std::abs(value) < 1e4 || std::abs(value) >= 1e9) return format_number(value, 5);
  return std::abs(value) < 1e6 ? format_number(value / 1e3, 5) + "k"
                               : format_number(value / 1e6, 5) + "M";
}

/// Draws a chart as a <figure>. Its classes are those of the report's style sheet.
class ChartDrawing {
 public:
  explicit ChartDrawing(const Chart& chart)
      : chart_(chart), x_(chart.log_x, left, right), y_(chart.log_y, bottom, top) {
    for (const Series& series : chart.series) {
      for (const Point& point : shown(series)) {
        x_.include(point.x);
        y_.include(point.y);
      }
    }
    x_.widen(0.02);
    y_.widen(0.05);
  }

  std::string html() const {
    std::string lines;
    std::string legend;
    for (std::size_t i = 0; i < chart_.series.size(); ++i) {
      const Series& series = chart_.series[i];
      const std::string style = concat("class=\"s", i % colors, series.dashed ? " dashed\"" : "\"");
      lines += concat("<g ", style, '>', line(series), "</g>\n");
      legend += concat("<li><i ", style, "></i>", escape_html(series.name), "</li>");
    }
    const std::string title = escape_html(chart_.title);
    return concat("<figure><figcaption>", title, "</figcaption>\n",
                  R"(<svg viewBox="0 0 560 310" role="img" aria-label=")", title, "\">\n", axes(),
                  lines, "</svg><ul>", legend, "</ul></figure>\n");
  }

 private:
  static constexpr double left = 68;
  static constexpr double right = 545;
  static constexpr double top = 8;
  static constexpr double bottom = 264;
  static constexpr std::size_t colors = 8;
  static constexpr std::size_t most_dots = 12;

  std::vector<Point> shown(const Series& series) const {
    std::vector<Point> points = series.points;
    std::erase_if(points, [&](const Point& p) { return !x_.shows(p.x) || !y_.shows(p.y); });
    return points;
  }

  static std::string label(double x, double y, const char* attributes, const std::string& text) {
    return concat("<text x=\"", x, "\" y=\"", y, "\" ", attributes, '>', escape_html(text),
                  "</text>\n");
  }

  std::string axes() const {
    constexpr const char* centered = "text-anchor=\"middle\"";
    std::string grid;
    std::string labels;
    for (const double tick : x_.ticks()) {
      grid += concat('M', x_.pixel(tick), ' ', top, 'V', bottom + 4);
      labels += label(x_.pixel(tick), bottom + 19, centered, tick_label(tick));
    }
    for (const double tick : y_.ticks()) {
      grid += concat('M', left - 4, ' ', y_.pixel(tick), 'H', right);
      labels += label(left - 8, y_.pixel(tick) + 4, "text-anchor=\"end\"", tick_label(tick));
    }
    return concat(R"(<path class="grid" d=")", grid, R"("/><path class="axis" d="M)", left, ' ',
                  top, 'V', bottom, 'H', right, "\"/>\n", labels,
                  label((left + right) / 2, bottom + 39, centered, chart_.x_label),
                  label(-(top + bottom) / 2, 12,
                        R"svg(text-anchor="middle" transform="rotate(-90)")svg", chart_.y_label));
  }

  std::string line(const Series& series) const {
    const std::vector<Point> points = shown(series);
    const bool dotted = points.size() <= (series.dashed ? 1 : most_dots);
    std::string corners;
    std::string dots;
    for (const Point& point : points) {
      const std::string x = format_number(x_.pixel(point.x));
      const std::string y = format_number(y_.pixel(point.y));
      corners += concat(x, ',', y, ' ');
      if (dotted) dots += concat("<circle cx=\"", x, "\" cy=\"", y, R"(" r="3"/>)");
    }
    return concat("<polyline points=\"", corners, "\"/>", dots);
  }

  const Chart& chart_;
  Axis x_;
  Axis y_;
};

}  // namespace detail
}  // namespace hyperexpert
