#pragma once

// Text for the language-model examples. Tokens are bytes, and the last tenth is held out.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <hyperexpert/io.hpp>
#include <hyperexpert/micro_deepseek.hpp>
#include <hyperexpert/report/markup.hpp>
#include <iostream>
#include <iterator>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "program.hpp"

namespace example {

using Tokens = std::vector<std::int32_t>;

inline constexpr hx::Index vocab_size = 256;

inline Tokens to_tokens(std::string_view bytes) {
  Tokens tokens(bytes.size());
  std::transform(bytes.begin(), bytes.end(), tokens.begin(),
                 [](unsigned char byte) { return byte; });
  return tokens;
}

/// Sequences [batch, length], and the token after each of theirs.
template <class B>
struct Batch {
  hx::Tensor<B, std::int32_t> ids;
  hx::Tensor<B, std::int32_t> targets;

  /// A sequence that runs off the text's end is padded, and the padding is no target.
  Batch(std::string_view text, std::span<const hx::Index> starts, hx::Index length) {
    Tokens inputs;
    Tokens next;
    for (const hx::Index start : starts) {
      const Tokens window = to_tokens(text.substr(start, length + 1));
      inputs.insert(inputs.end(), window.begin(), window.end() - 1);
      next.insert(next.end(), window.begin() + 1, window.end());
      inputs.resize(inputs.size() + length + 1 - window.size(), 0);
      next.resize(inputs.size(), hx::ignore_index);
    }
    ids = {{std::ssize(starts), length}, inputs};
    targets = {ids.shape(), next};
  }
};

class Text {
 public:
  /// For a model that sees `length` tokens at a time.
  Text(const std::filesystem::path& path, hx::Index length) : length_(length) {
    std::ifstream file(path, std::ios::binary);
    hx::require(file.is_open() && !is_directory(path), "cannot read the text file ", path.string());
    bytes_.assign(std::istreambuf_iterator<char>(file), {});
    const std::size_t nul = bytes_.find('\0');
    hx::require(nul == std::string::npos, path.string(), " has a NUL byte at offset ", nul,
                ", so it is UTF-16, UTF-32 or not text. Save it as UTF-8, for example with iconv");
    note_encoding(path);
    const hx::Index least = std::max<hx::Index>(20, (length + 1) * 10 / 9 + 1);
    hx::require(std::ssize(bytes_) >= least, path.string(), " is too short: it has ", bytes_.size(),
                " bytes, and a block size of ", length, " with a tenth held out needs ", least);
  }

  std::string_view training() const {
    return std::string_view(bytes_).substr(0, bytes_.size() * 9 / 10);
  }
  std::string_view held_out() const { return std::string_view(bytes_).substr(training().size()); }

  /// Tells a resumed run whether this is the text that it started on.
  std::string fingerprint() const {
    std::uint64_t hash = 0;
    for (const unsigned char byte : bytes_) hash = hx::Rng(hash + byte).next();
    return std::to_string(bytes_.size()) + " bytes, hash " + std::to_string(hash);
  }

  /// Where a step's training sequences start. The step decides, so a resume needs no random state.
  std::vector<hx::Index> random_starts(std::uint64_t seed, hx::Index step, hx::Index count) const {
    hx::Rng rng(hx::Rng(seed).next() + static_cast<std::uint64_t>(step));
    std::vector<hx::Index> starts(count);
    for (hx::Index& start : starts) start = rng.below(std::ssize(training()) - length_);
    return starts;
  }

  /// The cross-entropy in nats per byte over the held-out text, or over its first `limit` bytes.
  template <class B, class T>
  double cross_entropy(const hx::MicroDeepSeek<B, T>& model,
                       std::size_t limit = std::string::npos) const {
    const std::string_view text = held_out().substr(0, limit);
    const hx::Index predicted = std::ssize(text) - 1;
    const hx::Index stride = length_ * std::max<hx::Index>(1, 4096 / length_);
    double total = 0;
    for (hx::Index first = 0; first < predicted; first += stride) {
      const hx::Index last = std::min(first + stride, predicted);
      std::vector<hx::Index> starts;
      for (hx::Index start = first; start < last; start += length_) starts.push_back(start);
      const Batch<B> batch(text, starts, length_);
      total +=
          model(batch.ids, batch.targets).cross_entropy.item() * static_cast<double>(last - first);
    }
    return total / static_cast<double>(predicted);
  }

  /// The same over all of it, as a result: `name` says whose, if it is not finite.
  template <class Model>
  double score(const Model& model, const std::string& name) const {
    const double nats = cross_entropy(model);
    hx::require(std::isfinite(nats), "the held-out cross-entropy of ", name,
                " is not finite: its training has diverged, and needs a lower learning rate");
    return nats;
  }

 private:
  /// Other bytes can be modelled, but whoever saved a text like this may not know that they count.
  void note_encoding(const std::filesystem::path& path) const {
    const auto note = [&](bool found, const char* what) {
      if (found)
        std::cerr << "note: " + path.string() + " has " + what +
                         "; tokens are bytes, so it is modelled as it is\n";
    };
    note(bytes_.starts_with("\xef\xbb\xbf"), "a byte order mark");
    note(bytes_.find('\r') != std::string::npos, "CR or CRLF line ends");
  }

  std::string bytes_;
  hx::Index length_;
};

/// Refuses a batch whose activations and their gradients, of which this counts the largest, cannot
/// fit. The kernel would grant the memory, and then kill the process.
template <class B, class T>
void require_room_for_batch(const hx::MicroDeepSeekOptions& model, hx::Index sequences) {
  const auto real = [](hx::Index size) { return static_cast<double>(size); };
  const hx::ExpertsOptions& experts = model.experts;
  const double hidden =
      experts.hidden > 0 ? real(experts.hidden) : real(model.n_embd) * real(experts.hidden_mult);
  const double block = 8 * real(model.n_embd) + 2 * real(model.top_k) * hidden;
  const double bytes = 2 * sizeof(T) * real(sequences) * real(model.block_size) *
                       (real(model.vocab_size) + real(model.n_layer) * block);
  hx::require(bytes <= static_cast<double>(B::total_memory()), "a step with this `batch` needs ",
              hx::format_number(bytes / 1e9, 3), " GB or more, but there are ", B::total_memory(),
              " bytes of memory");
}

}  // namespace example
