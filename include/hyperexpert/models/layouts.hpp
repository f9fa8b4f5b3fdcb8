#pragma once

// Sets a text as files really have it. A model writes tidy paragraphs, but reads all of these. With
// no tokenizer, a layout swaps each token for others of the vocabulary, where they exist.

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "hyperexpert/core/random.hpp"

namespace hyperexpert::detail {

class Layouts {
  using Text = std::vector<std::int32_t>;

 public:
  /// Each id's spelling, in which byte-level BPE writes a space as Ġ, and SentencePiece as ▁.
  explicit Layouts(std::vector<std::string> vocabulary) : spellings_(std::move(vocabulary)) {
    for (std::int32_t id = 0; const std::string& spelling : spellings_)
      ids_.emplace(spelling, id++);
    ids_.erase("");
    const bool is_byte_level = ids_.contains("Ġ") && ids_.contains("Ċ");
    space_ = is_byte_level ? "Ġ" : "▁";
    line_break_ = is_byte_level ? "Ċ" : "\n";
  }

  /// Most texts get one layout or none, as often as `hyperexpert shrink` gives them. The length
  /// stays.
  void apply(std::span<std::int32_t> tokens, Rng& rng) const {
    Text text(tokens.begin(), tokens.end());
    if (rng.uniform() < 0.04) text = lower_case(text);
    if (rng.uniform() < 0.15) text = spaced(text);
    if (rng.uniform() < 0.15) text = wrapped(text, static_cast<std::size_t>(50 + rng.below(30)));
    std::copy_n(text.begin(), tokens.size(), tokens.begin());
  }

  Text lower_case(const Text& text) const {
    Text out;
    for (const std::int32_t id : text) {
      std::string word = spelling(id);
      for (char& c : word) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
      if (!append(out, {word})) out.push_back(id);
    }
    return out;
  }

  /// Spaces around punctuation, as in corpora that a word tokenizer has been over.
  Text spaced(const Text& text) const {
    Text out;
    bool follows_mark = false;
    for (const std::int32_t id : text) {
      const std::string word = spelling(id);
      const bool wants_space = !word.empty() && (follows_mark || is_mark(word.front()));
      const bool is_done = wants_space && (append(out, {space_ + word}) ||
                                           append(out, {space_ + word.front(), word.substr(1)}));
      if (!is_done) out.push_back(id);
      follows_mark = !word.empty() && is_mark(word.back());
    }
    return out;
  }

  /// Hard line breaks, as in mail, licences and old books.
  Text wrapped(const Text& text, std::size_t width) const {
    Text out;
    std::size_t column = 0;
    for (const std::int32_t id : text) {
      const std::string word = spelling(id);
      const bool has_space = word.starts_with(space_);
      const std::string bare = has_space ? word.substr(space_.size()) : word;
      column = word.find(line_break_) != std::string::npos
                   ? 0
                   : column + bare.size() + (has_space ? 1 : 0);
      if (has_space && column > width && append(out, {line_break_, bare})) {
        column = bare.size();
      } else {
        out.push_back(id);
      }
    }
    return out;
  }

 private:
  static bool is_mark(char c) {
    return std::string_view(R"(!"#$%&'()*+,-./:;=?@[\]^`{|}~)").find(c) != std::string_view::npos;
  }

  /// A model may have more ids than its tokenizer.
  std::string spelling(std::int32_t id) const {
    return id < std::ssize(spellings_) ? spellings_[static_cast<std::size_t>(id)] : "";
  }

  /// Only if the vocabulary has all of the words.
  bool append(Text& text, std::initializer_list<std::string> words) const {
    const auto is_known = [&](const std::string& word) { return ids_.contains(word); };
    if (!std::all_of(words.begin(), words.end(), is_known)) return false;
    for (const std::string& word : words) text.push_back(ids_.at(word));
    return true;
  }

  std::vector<std::string> spellings_;
  std::unordered_map<std::string, std::int32_t> ids_;
  std::string space_;
  std::string line_break_;
};

}  // namespace hyperexpert::detail
