#include <sys/resource.h>

#include <csignal>
#include <limits>
#include <thread>

#include "io/files.hpp"

BOOST_FIXTURE_TEST_SUITE(safetensors_files, files::Folder)

using namespace files;
using namespace std::string_literals;
using support::check_error;
using support::values;

BOOST_AUTO_TEST_CASE(every_type_and_shape_round_trips) {
  const auto wide = hx::randn<B, double>({3, 700, 501}, rng);  // several pieces, and ragged
  const auto narrow = hx::cast<hx::bfloat16>(wide);
  hx::SafetensorsWriter writer;
  writer.add("wide", wide);
  writer.add("narrow", narrow);
  writer.add("a \"scalar\" é", hx::Tensor<B, std::int32_t>({}, {-7}));
  writer.add("empty", hx::Tensor<B, float>({0, 5}));
  writer.metadata["note"] = "line\nbreak";
  writer.write(folder / "file");

  const hx::Safetensors file(folder / "file");
  BOOST_TEST((file.metadata() == hx::Metadata{{"format", "pt"}, {"note", "line\nbreak"}}));
  BOOST_TEST(file.names().size() == 4U);
  BOOST_TEST(file.dtype("narrow") == "BF16");
  BOOST_TEST((values(file.read<B, double>("wide")) == values(wide)));
  BOOST_TEST((values(file.read<B, hx::bfloat16>("wide")) == values(narrow)));
  BOOST_TEST((values(file.read<B, float>("narrow")) == values(narrow)));
  BOOST_TEST((file.read<B, std::int64_t>("a \"scalar\" é").item() == -7));
  BOOST_TEST((file.read<B, double>("empty").shape() == hx::Shape{0, 5}));

  std::vector<double> rows(std::size_t{2} * 501);
  file.read_rows("narrow", 2098, 2, rows.data());
  BOOST_TEST((rows == values(narrow.reshape({2100, 501}).slice(2098, 2100))));
  check_error([&] { file.read_rows("narrow", 2099, 2, rows.data()); }, {"2100 rows", "2099"});
  check_error([&] { file.shape("x"); }, {"'x' is missing", "'narrow'"});
  check_error([&] { writer.add("wide", wide); }, {"two tensors", "'wide'"});
  writer.metadata["note"] = "\xff";
  check_error([&] { writer.write(folder / "file"); }, {"UTF-8"});
}

BOOST_AUTO_TEST_CASE(every_half_converts_exactly) {
  std::vector<std::uint16_t> all(1 << 16);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<std::uint16_t>(i);
  const auto read = hx::Safetensors(put(single("F16", "[65536]", bytes(all)))).read<B, float>("x");
  int wrong = 0;
  for (const std::uint16_t bits : all) {
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    double expected = std::ldexp(exponent > 0 ? 1024 + fraction : 2 * fraction, exponent - 25);
    if (exponent == 31) expected = std::numeric_limits<double>::infinity();
    const float value = read.data()[bits];
    const bool is_right =
        exponent == 31 && fraction > 0 ? std::isnan(value) : std::abs(value) == expected;
    wrong += is_right && std::signbit(value) == (bits >= 0x8000) ? 0 : 1;
  }
  BOOST_TEST(wrong == 0);
}

BOOST_AUTO_TEST_CASE(numbers_convert_where_they_fit) {
  const auto ids = [&](const std::string& dtype, const std::string& data) {
    return hx::Safetensors(put(single(dtype, "[2,1]", data))).read<B, std::int32_t>("x");
  };
  const auto check = [&]<class T>(const std::string& dtype, T value) {
    BOOST_TEST((ids(dtype, bytes<T>({1, value})).data()[1] == static_cast<double>(value)), dtype);
  };
  check("I8", std::int8_t{-100});
  check("U8", std::uint8_t{200});
  check("I16", std::int16_t{-30000});
  check("U16", std::uint16_t{50257});
  check("U32", std::uint32_t{2147483647});
  check("I64", std::int64_t{-2147483648});
  check("U64", std::uint64_t{5});
  check_error([&] { ids("I64", bytes<std::int64_t>({0, 2147483648})); }, {"row 1", "range", "I32"});
  check_error([&] { ids("U32", bytes<std::uint32_t>({0x80000000, 0})); }, {"row 0", "range"});
  check_error([&] { ids("F32", bytes<float>({1, 2})); }, {"'F32'", "integers are needed"});
  const hx::Safetensors huge(put(single("F64", "[2]", bytes<double>({HUGE_VAL, 1e300}))));
  check_error([&] { huge.read<B, float>("x"); }, {"column 1", "range", "F32"});
}

BOOST_AUTO_TEST_CASE(odd_but_legal_files_read) {
  const std::string header = R"({"__metadata__":null,)" + entry("x", "F32", "[2]", 3, 11) + ',' +
                             entry("mask", "BOOL", "[1]", 0, 1) + ',' +
                             entry("q", "F8_E4M3", "[2]", 1, 3) + ',' +
                             entry("none", "C64", "[0]", 3, 3) + '}';
  // Lengths whose first bytes look like JSON and like a pickle.
  for (const std::size_t length : {0x17bU, 0x280U}) {
    std::string padded = header;
    padded.resize(length, ' ');
    const hx::Safetensors file(put(safetensors(padded, "abc" + bytes<float>({1.5, -2}))));
    BOOST_TEST((values(file.read<B, float>("x")) == std::vector{1.5, -2.0}));
    check_error([&] { file.read<B, float>("q"); }, {"'q'", "F8_E4M3", "save it as"});
  }
}

BOOST_AUTO_TEST_CASE(bad_files_are_named_with_their_cause) {
  const std::string four(4, 'a');
  const std::string x = entry("x", "F32", "[1]", 0, 4);
  const std::string good = single("F32", "[1]", four);
  const auto header = [&](const std::string& text) { return safetensors('{' + text + '}', four); };
  const std::pair<std::string, const char*> cases[] = {
      {"", "empty"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"},
      {"PK\3\4..........archive/data.pkl", "torch.load"},
      {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20", "pickle"},
      {"PK\3\4..........x.npy", ".npz"},
      {"\x93NUMPY\1\0........"s, "hx::Npy"},
      {"<!DOCTYPE html><html>", "web page"},
      {"\x1f\x8b\x08..........", "gzip"},
      {"some plain text, long enough", "not a safetensors file"},
      {"```json\n{\"weight_map\": {}}\n```", "starts with '```json?{'"},
      {good + "!", "1 trailing bytes"},
      {bytes<std::uint64_t>({~0ULL}) + "{}", "the limit is 100000000"},
      {header(x + ','), "not valid JSON"},
      {header("\"\xff\":0"), "UTF-8"},
      {safetensors(" []"), "not a JSON object"},
      {header("\"a\":" + std::string(100000, '[')), "limit of 16 levels"},
      {header(x + ',' + x), "duplicate key 'x'"},
      {header(x + ',' + entry("y", "F32", "[1]", 0, 4)), "overlaps"},
      {header(entry("x", "F16", "[1]", 2, 4)), "hole"},
      {header(entry("x", "F32", "[0]", 4, 0)), "a start and an end"},
      {header(x + R"(,"__metadata__":{"step":1})"), "strings to strings"},
      {header(R"("x":7)"), "no dtype"},
      {single("F32", "[2]", four), "needs 8"},
      {single("F32", "[-1]", four), "list of sizes"},
      {single("F32", "[1.0]", four), "list of sizes"},
      {single("F32", "[1,1,1,1,1,1,1,1,1]", four), "the limit is 8"},
      {single("F32", "[4294967296,4294967296]", ""), "2^56"},
      {R"({"model_type": "gpt2"})", "no weight_map"},
      {"\xff\xfe{\0\"\0w\0e\0i\0"s, "UTF-16"},
      {R"({"weight_map": {"x": "../other"}})", "in the index's folder"},
      {R"({"weight_map": {"y": "shard"}})", "no such tensor"}};
  put(good, "shard");
  for (const auto& [data, cause] : cases) {
    const Path path = put(data);
    check_error([&] { static_cast<void>(hx::Safetensors(path)); }, {cause, path.string()});
  }
  for (std::size_t size = 1; size < good.size(); ++size)
    check_error([&] { hx::Safetensors(put(good.substr(0, size))).names(); }, {"truncated"});
  check_error([&] { hx::Safetensors(folder / "absent").names(); }, {"absent", "No such file"});
  check_error([&] { hx::Safetensors(folder).names(); }, {"is a folder"});

  const hx::Safetensors shrinking(put(good));
  std::filesystem::resize_file(folder / "file", good.size() - 1);
  check_error([&] { shrinking.read<B, float>("x"); }, {"cut off"});

  std::string crowd;
  for (int i = 0; i <= 500'000; ++i) crowd += '"' + std::to_string(i) + "\":0,";
  check_error([&] { hx::Safetensors(put(header(crowd + x))).names(); }, {"limit of 500000"});
}

BOOST_AUTO_TEST_CASE(rows_past_4_gib_read) {
  constexpr std::size_t size = std::size_t{12} << 30;
  const std::string head = safetensors('{' + entry("x", "F32", "[1610612736,2]", 0, size) + '}');
  const Path path = put(head);
  std::filesystem::resize_file(path, head.size() + size - 8);  // a hole, which takes no disk
  std::ofstream(path, std::ios::app | std::ios::binary) << bytes<float>({3, 4});
  std::vector<double> row(2);
  hx::Safetensors(path).read_rows("x", 1610612735, 1, row.data());
  BOOST_TEST((row == std::vector{3.0, 4.0}));
}

BOOST_AUTO_TEST_CASE(a_failed_write_leaves_the_old_file_alone) {
  const Path path = put("old");
  put(std::string(99, 'k'), ".file.partial");  // of a writer that was killed
  hx::detail::write_file(path, "new");
  BOOST_TEST(contents(path) == "new");
  BOOST_TEST(file_count() == 1);

  rlimit old{};
  getrlimit(RLIMIT_FSIZE, &old);
  const rlimit small{1 << 26, old.rlim_max};  // above the size of any log that the tests write to
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  check_error([&] { hx::save_npy(path, hx::Tensor<B, float>({1 << 24})); },
              {path.string(), "is full"});
  setrlimit(RLIMIT_FSIZE, &old);
  std::signal(SIGXFSZ, handler);
  BOOST_TEST(contents(path) == "new");
  BOOST_TEST(file_count() == 1);

  check_error([&] { hx::detail::write_file(folder / "no" / "file", ""); }, {"create its folder"});
  check_error([&] { hx::detail::write_file(folder, ""); }, {"a folder or a device"});
  std::filesystem::create_symlink(path, folder / "link");
  hx::detail::write_file(folder / "link", "through");
  BOOST_TEST(contents(path) == "through");
}

BOOST_AUTO_TEST_CASE(two_writers_of_one_name_take_turns) {
  const auto write = [&](char letter) {
    for (int i = 0; i < 10; ++i) hx::detail::write_file(folder / "file", std::string(9999, letter));
  };
  std::thread other(write, 'a');
  write('b');
  other.join();
  const std::string result = contents(folder / "file");
  BOOST_TEST((result == std::string(9999, result.at(0))));
  BOOST_TEST(file_count() == 1);
}

BOOST_AUTO_TEST_SUITE_END()
