#include <numeric>

#include "io/files.hpp"

BOOST_FIXTURE_TEST_SUITE(npy_files, files::Folder)

using namespace files;
using support::check_error;
using support::values;

std::string raw_npy(const std::string& header, const std::string& data, char version = 1) {
  const std::string length = bytes<std::uint64_t>({header.size()}).substr(0, version == 1 ? 2 : 4);
  return "\x93NUMPY" + std::string{version, 0} + length + header + data;
}

std::string npy(const std::string& descr, const std::string& shape, const std::string& data,
                const std::string& fortran = "False", char version = 1) {
  return raw_npy(
      "{'descr': '" + descr + "', 'fortran_order': " + fortran + ", 'shape': " + shape + ", }  \n",
      data, version);
}

BOOST_AUTO_TEST_CASE(every_layout_gives_the_same_values) {
  const std::string plain = bytes<float>({1, 2, 3, 4, 5, 6});
  const std::string bf16 = bytes<std::uint16_t>({0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0});
  const std::string cases[] = {
      npy("<f4", "(2, 3)", plain),
      npy("<f4", "(2L, 3L)", plain, "False", 2),
      npy("<f8", "(2, 3)", bytes<double>({1, 4, 2, 5, 3, 6}), "True", 3),
      npy("<f2", "(2, 3)", bytes<std::uint16_t>({0x3c00, 0x4000, 0x4200, 0x4400, 0x4500, 0x4600})),
      npy(">f2", "(2, 3)", bytes<std::uint16_t>({0x3c, 0x44, 0x40, 0x45, 0x42, 0x46}), "True"),
      npy(">f4", "(2, 3)", bytes<std::uint32_t>({0x803f, 0x40, 0x4040, 0x8040, 0xa040, 0xc040})),
      npy("|V2", "(2, 3)", bf16),
      npy("<V2", "(2, 3)", bf16),
      npy("<u2", "(2, 3)", bf16),
      raw_npy(R"({"shape":(2,3,),"fortran_order":False,"descr":"<f4"})", plain)};
  for (const std::string& data : cases) {
    const hx::Npy file(put(data), {.uint16_is_bfloat16 = true});
    BOOST_TEST((file.shape() == hx::Shape{2, 3}));
    BOOST_TEST((values(file.read<B, float>()) == std::vector<double>{1, 2, 3, 4, 5, 6}),
               file.dtype());
  }
  const hx::Npy ambiguous(put(npy("<u2", "(6,)", bf16)));
  check_error([&] { ambiguous.read<B, float>(); }, {"'<u2'", "ambiguous", "uint16_is_bfloat16"});
  BOOST_TEST((ambiguous.read<B, std::int32_t>().data()[1] == 0x4000));
}

BOOST_AUTO_TEST_CASE(fortran_order_reads_by_rows_at_any_rank) {
  std::vector<std::int64_t> stored(24);
  for (std::size_t i = 0; i < 24; ++i)  // [2, 3, 4]
    stored[i / 12 + i / 4 % 3 * 2 + i % 4 * 6] = static_cast<std::int64_t>(i);
  std::vector<std::int32_t> rows(12);
  std::vector<std::int32_t> expected(12);
  std::iota(expected.begin(), expected.end(), 8);
  hx::Npy(put(npy("<i8", "(2, 3, 4)", bytes(stored), "True"))).read_rows(2, 3, rows.data());
  BOOST_TEST((rows == expected));
}

BOOST_AUTO_TEST_CASE_TEMPLATE(saved_arrays_read_back, T, support::Scalars) {
  for (const hx::Shape& shape : {hx::Shape{}, hx::Shape{5}, hx::Shape{0, 3}, hx::Shape{2, 3, 4}}) {
    const auto tensor = hx::randn<B, T>(shape, rng);
    hx::save_npy(folder / "x.npy", tensor);
    const auto read = hx::Npy(folder / "x.npy").read<B, T>();
    BOOST_TEST(read.shape() == shape);
    BOOST_TEST((values(read) == values(tensor)));
    BOOST_TEST((std::filesystem::file_size(folder / "x.npy") - tensor.bytes()) % 64 == 0U);
  }
}

BOOST_AUTO_TEST_CASE(bad_files_are_named_with_their_cause) {
  const std::string good = npy("<f4", "(1,)", "abcd");
  const std::pair<std::string, const char*> cases[] = {
      {"", "empty"},
      {"1.0, 2.0, 3.0\n", "not a .npy file"},
      {"PK\3\4..........x.npy", ".npz"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
      {good + good, "several arrays"},
      {npy("<f4", "(1,)", "abcd", "False", 4), "version 4"},
      {npy("|O", "(1,)", "\x80\x04"), "Python objects"},
      {npy("<c8", "(0,)", ""), "'<c8' is not supported"},
      {npy("", "(0,)", ""), "not supported"},
      {npy("<f4", "(-1,)", ""), "negative"},
      {npy("<f4", "(4294967296, 4294967296)", ""), "2^56"},
      {npy("<f4", "(99999999999999999999,)", ""), "damaged"},
      {npy("<f4", "(1,1,1,1,1,1,1,1,1)", "abcd"), "the limit is 8"},
      {npy("<f4", "(1,)", "abcd", "Maybe"), "damaged at 'Maybe"},
      {raw_npy("{'descr': '<f4', 'shape': ()}", "abcd"), "damaged"},
      {raw_npy("{'descr': [('a', '<f4')]}", ""), "named fields"},
      {raw_npy(std::string(70000, ' '), "", 2), "the limit is 65536"}};
  for (const auto& [data, cause] : cases) {
    const Path path = put(data);
    check_error([&] { static_cast<void>(hx::Npy(path)); }, {cause, path.string()});
  }
  for (std::size_t size = 1; size < good.size(); ++size)
    check_error([&] { hx::Npy(put(good.substr(0, size))).shape(); }, {"truncated"});
}

BOOST_AUTO_TEST_SUITE_END()
