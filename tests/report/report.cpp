#include "data/caches.hpp"

BOOST_FIXTURE_TEST_SUITE(report, caches::Folder)

std::size_t occurrences(const std::string& text, const std::string& part) {
  std::size_t count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

BOOST_AUTO_TEST_CASE(text_stays_text_everywhere) {
  const std::string text = "<b a=\"'\">&é\xff\x01";
  hx::Report page(text);
  page.heading(text);
  page.paragraph(text);
  page.preformatted(text);
  page.table({text}, {{text}});
  page.chart({text, text, text, {{text, {{1, 2}}}}});
  BOOST_TEST(occurrences(page.html(), "&#60;b a=&#34;&#39;&#34;&#62;&#38;é��") == 12U);
  BOOST_TEST(occurrences(page.html(), "<b ") == 0U);
}

BOOST_AUTO_TEST_CASE(a_chart_draws_what_it_can_and_stays_finite) {
  const std::vector<std::vector<hx::Point>> lines{{},
                                                  {{0, 0}},
                                                  {{1, 5}, {2, 5}},
                                                  {{1, NAN}, {HUGE_VAL, 1}, {3, -1}},
                                                  {{1, 1e-299}, {2, 1e299}, {3, -1e308}}};
  for (const auto& points : lines) {
    for (const bool log : {false, true}) {
      const std::string svg =
          hx::detail::ChartDrawing({"", "", "", {{"", points}}, log, log}).html();
      for (const char* word : {"nan", "inf", "–"}) BOOST_TEST(occurrences(svg, word) == 0U, svg);
      BOOST_TEST(occurrences(svg, "<text") >= 4U, svg);
    }
  }
  BOOST_TEST(hx::format_count(-123'456) == "-123,456");
}

BOOST_AUTO_TEST_CASE(a_resumed_log_drops_what_followed_the_checkpoint) {
  const auto path = folder / "metrics.jsonl";
  hx::MetricsLog first(path);
  first.write({{"step", 1}, {"loss", NAN}, {"text", "\"\n\xff"}});
  first.write({{"step", 2}, {"loss", 0.1}});
  first.write({{"step", 3}, {"loss", 0.2}});
  std::ofstream(path, std::ios::app) << R"({"step":1,"lo)";

  hx::MetricsLog resumed(path, 2);
  resumed.write({{"step", 3}});
  BOOST_TEST(files::contents(path) == R"({"step":1,"loss":null,"text":"\"\n�"}
{"step":2,"loss":0.1}
{"step":3}
)");
  const std::vector<hx::Point> losses = hx::curve(resumed.records(), "/loss");
  BOOST_TEST((losses.size() == 2 && std::isnan(losses[0].y) && losses[1].y == 0.1));
}

BOOST_AUTO_TEST_SUITE_END()
