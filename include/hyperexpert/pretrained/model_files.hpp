#pragma once

// Which of a folder's files belong to its model. People keep their own data beside a model, and
// upload what is made from it, so a file is left behind unless something says that it belongs.

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/io/atomic_file.hpp"

namespace hyperexpert {

/// Each list is sorted, and relative to the folder.
struct ModelFiles {
  /// Configs, the tokenizer, templates, processors, the model's code, its card, licence and
  /// notices.
  std::vector<std::filesystem::path> kept;
  /// All else. A subfolder of which nothing is kept counts as one entry.
  std::vector<std::filesystem::path> left;
  std::vector<std::filesystem::path> weights;  // model.safetensors, or its shards and their index
};

namespace detail {

inline constexpr const char* config_file = "config.json";
inline constexpr const char* weights_file = "model.safetensors";
inline constexpr const char* weights_index = "model.safetensors.index.json";
inline constexpr const char* adapter_config_file = "adapter_config.json";
inline constexpr const char* record_file = "shrink.json";
inline constexpr const char* card_file = "README.md";
inline constexpr const char* teachers_card_file = "teacher_README.md";

/// These may name the model's code.
inline constexpr std::array model_configs{config_file,
                                          "generation_config.json",
                                          "tokenizer_config.json",
                                          "processor_config.json",
                                          "preprocessor_config.json",
                                          "video_preprocessor_config.json",
                                          "audio_tokenizer_config.json"};

/// In a pattern, * is one or more characters, and # one or more digits.
inline constexpr std::array model_file_patterns{
    card_file, teachers_card_file,
    // Tokenizers
    "tokenizer.json", "tokenizer.#.#.#.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "tokenizer.model", "tokenizer.model.v#",
    "tokenizer.model.v#m#", "spiece.model", "spm.model", "sentencepiece.model",
    "sentencepiece.bpe.model", "tekken.json", "tiktoken.model", "*.tiktoken",
    // Templates
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
    // Code, by transformers' names for it
    "modeling_*.py", "configuration_*.py", "tokenization_*.py", "custom_generate/generate.py",
    "custom_generate/requirements.txt",
    // Licences, where the REUSE convention puts them
    "LICENSES/*.txt"};

/// Only these subfolders are looked into.
inline constexpr std::array model_subfolders{"additional_chat_templates", "custom_generate",
                                             "LICENSES"};

inline bool fits_pattern(std::string_view name, std::string_view pattern) {
  if (pattern.empty() || name.empty()) return name.empty() && pattern.empty();
  const char wanted = pattern.front();
  const bool repeats = wanted == '*' || wanted == '#';
  const bool fits = wanted == '*'   ? name.front() != '/'
                    : wanted == '#' ? name.front() >= '0' && name.front() <= '9'
                                    : name.front() == wanted;
  return fits && (fits_pattern(name.substr(1), pattern.substr(1)) ||
                  (repeats && fits_pattern(name.substr(1), pattern)));
}

/// What is hidden, and what `--overwrite` has set aside for its owner.
inline bool never_belongs(std::string_view name) {
  return name.starts_with('.') || name.starts_with("edited_");
}

inline bool is_weights_file(std::string_view name) {
  return name == weights_file || name == weights_index ||
         fits_pattern(name, "model-#-of-#.safetensors") ||
         fits_pattern(name, "model.safetensors-#-of-#.safetensors");
}

/// The runs of letters, digits and those of `also`.
inline std::vector<std::string> words_of(std::string_view text, std::string_view also = "") {
  std::vector<std::string> words(1);
  for (const char c : text) {
    if (std::isalnum(static_cast<unsigned char>(c)) != 0 ||
        also.find(c) != std::string_view::npos) {
      words.back() += c;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

/// License.txt, MODEL_LICENSE, LICENSE.Apache-2.0 or THIRD_PARTY_NOTICES.md. Among other words, the
/// legal one must be in capitals, which drivers_license.pdf and notice_to_staff.txt are not.
inline bool is_legal_text(const std::string& name) {
  const std::set<std::string> legal{"LICENSE", "LICENCE",   "LICENSES", "LICENCES", "NOTICE",
                                    "NOTICES", "COPYRIGHT", "COPYING",  "PATENTS",  "UNLICENSE"};
  const std::set<std::string> whole{"USE_POLICY",    "ACCEPTABLE_USE_POLICY", "TERMS_OF_USE",
                                    "MODEL_LICENSE", "THIRD_PARTY_NOTICES",   "AUTHORS"};
  const auto capitals = [](std::string text) {
    for (char& c : text) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
    return text;
  };
  const std::filesystem::path path(name);
  const std::string suffix = path.extension().string();
  const bool is_document =
      std::set<std::string>{".TXT", ".MD", ".RST", ".PDF", ".HTML"}.contains(capitals(suffix));
  // Any other suffix is a licence's own name or version, unless it is a file's type.
  const bool is_type =
      suffix.size() > 1 && std::islower(static_cast<unsigned char>(suffix[1])) != 0;
  if ((is_type && !is_document) || name.ends_with('~')) return false;
  const std::string stem = is_document ? path.stem().string() : name;
  if (legal.contains(capitals(stem)) || whole.contains(capitals(stem))) return true;
  bool found = false;
  for (const std::string& word : words_of(stem)) {
    if (capitals(word) == "KEY" || capitals(word) == "KEYS") return false;
    found = found || legal.contains(word);
  }
  return found;
}

/// Empty for what is too large to be a config or a module.
inline std::string source_text(const std::filesystem::path& path) {
  constexpr Index most = 16'000'000;
  const InputFile file(path);
  return file.size() > most ? "" : file.text(0, most);
}

/// The words within the braces that follow each `key`. It is no parser, so it reads Python's
/// dictionaries too, and configs that hold Infinity.
inline std::vector<std::string> words_under(std::string_view text, std::string_view key) {
  std::vector<std::string> words;
  for (auto at = text.find(key); at != std::string_view::npos; at = text.find(key, at)) {
    at += key.size();
    const std::size_t start = text.find_first_not_of(":= \t\r\n", at);
    if (start == std::string_view::npos || (text[start] != '{' && text[start] != '[')) continue;
    at = start;
    for (int depth = 0; at < text.size() && (at == start || depth > 0); ++at)
      depth += text[at] == '{' || text[at] == '[' ? 1 : text[at] == '}' || text[at] == ']' ? -1 : 0;
    for (std::string& word : words_of(text.substr(start, at - start), "_.-"))
      words.push_back(std::move(word));
  }
  return words;
}

/// The modules of a config's classes, which are written `module.Class` or
/// `owner/name--module.Class`.
inline std::vector<std::string> named_by_config(std::string_view text) {
  std::vector<std::string> files;
  for (const char* key : {"\"auto_map\"", "\"custom_pipelines\""}) {
    for (const std::string& word : words_under(text, key)) {
      const std::size_t dashes = word.rfind("--");
      const std::size_t start = dashes == std::string::npos ? 0 : dashes + 2;
      if (const std::size_t dot = word.find('.', start); dot != std::string::npos)
        files.push_back(word.substr(start, dot - start) + ".py");
    }
  }
  return files;
}

/// A module's relative imports, and its tokenizer's vocabulary.
inline std::vector<std::string> named_by_module(const std::string& text) {
  std::vector<std::string> files;
  for (const char* key : {"VOCAB_FILES_NAMES", "vocab_files_names"}) {
    for (const std::string& word : words_under(text, key)) {
      if (word.find('.') != std::string::npos) files.push_back(word);
    }
  }
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const std::vector<std::string> words = words_of(line.substr(0, line.find('#')), "_.");
    if (words.size() < 4 || words[0] != "from" || words[1][0] != '.') continue;
    if (words[1] != ".") files.push_back(words[1].substr(1) + ".py");
    for (std::size_t i = 3; words[1] == "." && i < words.size(); ++i)
      files.push_back(words[i] + ".py");
  }
  return files;
}

}  // namespace detail

/// Sorts a Hugging Face folder's files into those that a model made from it takes along, and the
/// rest. Code belongs if it has one of transformers' names, if a config names it, or if such code
/// imports it. Nothing hidden belongs. Links count as what they point to.
HX_COLD ModelFiles model_files(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  std::set<std::string> left;
  std::set<std::string> kept;
  const auto list = [&](const std::string& part) {
    std::error_code error;
    for (fs::directory_iterator at(folder / part, error), end; !error && at != end;
         at.increment(error))
      left.insert(part + at->path().filename().string());
    require(!error || !part.empty(), folder.string(), ": cannot list it: ", error.message());
  };
  list("");
  for (const char* name : detail::model_subfolders) list(detail::concat(name, '/'));

  std::vector<std::string> wanted(detail::model_configs.begin(), detail::model_configs.end());
  for (const std::string& name : left) {
    const auto fits = [&](const char* pattern) { return detail::fits_pattern(name, pattern); };
    if (std::any_of(detail::model_file_patterns.begin(), detail::model_file_patterns.end(), fits) ||
        (name.find('/') == std::string::npos && detail::is_legal_text(name)))
      wanted.push_back(name);
  }
  while (!wanted.empty()) {
    const fs::path name = wanted.back();
    wanted.pop_back();
    std::error_code error;
    if (detail::never_belongs(name.filename().string()) || !is_regular_file(folder / name, error) ||
        left.erase(name.string()) == 0)
      continue;
    kept.insert(name.string());
    left.erase(name.parent_path().string());
    const bool is_module = name.extension() == ".py";
    if (!is_module && !name.string().ends_with(detail::config_file)) continue;
    const std::string text = detail::source_text(folder / name);
    for (const std::string& other :
         is_module ? detail::named_by_module(text) : detail::named_by_config(text))
      wanted.push_back((name.parent_path() / other).string());
  }

  ModelFiles files{{kept.begin(), kept.end()}, {}, {}};
  for (const std::string& name : left) {
    if (left.contains(fs::path(name).parent_path().string())) continue;
    (detail::is_weights_file(name) ? files.weights : files.left).emplace_back(name);
  }
  return files;
}

}  // namespace hyperexpert
