#pragma once

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {

inline constexpr const char* unfinished_mark = ".unfinished";

/// The program that has marked the folder as unfinished, if one has.
inline std::optional<std::string> unfinished_by(const std::filesystem::path& folder) {
  std::ifstream mark(folder / unfinished_mark);
  std::string program;
  if (!mark.is_open()) return std::nullopt;
  return mark >> program ? program : "the run that writes it";
}

namespace detail {

/// distill may write into its cache's folder, which leaves the cache whole.
inline void require_whole_cache(const std::filesystem::path& folder) {
  const std::string program = unfinished_by(folder).value_or("distill");
  require(program == "distill", folder.string(), " is unfinished: ", program,
          " was interrupted, or is still running. Capture it again");
}

/// In name order, without hidden entries such as .DS_Store and ._shard.safetensors.
inline std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  require(!error, "cannot open the folder ", folder.string(), ": ", error.message());
  std::vector<std::filesystem::path> paths;
  for (const auto& entry : entries) {
    if (!entry.path().filename().string().starts_with('.')) paths.push_back(entry.path());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

}  // namespace detail

/// The names of a folder's layer_N folders, by N.
inline std::map<Index, std::string> layer_folders(const std::filesystem::path& folder) {
  std::map<Index, std::string> found;
  for (const std::filesystem::path& path : detail::list_folder(folder)) {
    const std::string name = path.filename().string();
    if (!name.starts_with("layer_") || !is_directory(path)) continue;
    Index number = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + 6, end, number);
    if (parsed.ec != std::errc() || parsed.ptr != end) continue;
    const auto [first, is_new] = found.emplace(number, name);
    require(is_new, folder.string(), " holds both ", first->second, " and ", name, ": keep one");
  }
  return found;
}

namespace detail {

inline std::string spell(const std::vector<Index>& numbers) {
  std::string text;
  for (const Index number : numbers) text += (text.empty() ? "" : " ") + std::to_string(number);
  return text.empty() ? "default" : text;
}

/// Those wanted, or all. A folder that is itself a cache has one layer, whose name is empty.
inline std::vector<std::string> layer_names(const std::filesystem::path& cache,
                                            const std::vector<Index>& wanted = {}) {
  const std::map<Index, std::string> found = layer_folders(cache);
  std::vector<Index> numbers;
  std::vector<std::string> names;
  for (const auto& [number, name] : found) {
    numbers.push_back(number);
    if (wanted.empty() || std::count(wanted.begin(), wanted.end(), number) > 0)
      names.push_back(name);
  }
  for (const Index number : wanted) {
    require(found.contains(number), "`layers`: ", cache.string(), " has no layer_", number,
            found.empty() ? ", and no other layer_N folder" : "; its layers are " + spell(numbers));
  }
  return found.empty() ? std::vector<std::string>{""} : names;
}

/// folder/name, or the folder itself for the layer with no name.
inline std::filesystem::path layer_path(const std::filesystem::path& folder,
                                        const std::string& name) {
  return name.empty() ? folder : folder / name;
}

}  // namespace detail
}  // namespace hyperexpert
