#pragma once

// A model that answers, with the cache that it keeps between turns.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <hyperexpert/decoder.hpp>
#include <optional>
#include <variant>
#include <vector>

#include "arrays.hpp"

namespace bindings {

class Decoder {
  using Path = std::filesystem::path;

 public:
  /// With no choice of type, it follows the checkpoint.
  Decoder(const Path& folder, const std::optional<Path>& adapter, bool in_8_bits,
          std::optional<bool> in_bf16, std::uint64_t seed)
      : state_((in_bf16 ? *in_bf16 : hx::is_stored_in_bfloat16(folder))
                   ? load<hx::bfloat16>(folder, adapter, in_8_bits)
                   : load<float>(folder, adapter, in_8_bits)),
        rng_(seed) {}

  const hx::DecoderOptions& options() const {
    return *std::visit([](const auto& own) { return &own.model.options(); }, state_);
  }

  /// The prompt is the whole conversation. on_token returns whether to go on.
  void generate(const std::vector<std::int32_t>& prompt, Index most, double temperature,
                Index top_k, double top_p, const std::function<bool(std::int32_t)>& on_token) {
    const hx::GenerateOptions options{most, temperature, top_k, top_p, on_token};
    std::visit([&](auto& own) { own.model.generate(prompt, options, rng_, own.cache); }, state_);
  }

 private:
  template <class T>
  struct Loaded {
    hx::Decoder<Cpu, T> model;
    hx::KvCache<Cpu, T> cache{};
  };
  using State = std::variant<Loaded<float>, Loaded<hx::bfloat16>>;

  template <class T>
  static State load(const Path& folder, const std::optional<Path>& adapter, bool in_8_bits) {
    auto model =
        hx::load_decoder<Cpu, T>(folder, {in_8_bits ? hx::Weights::int8 : hx::Weights::stored});
    if (adapter) hx::load_adapter(*adapter, model);
    return Loaded<T>{std::move(model)};
  }

  State state_;
  hx::Rng rng_;
};

inline void bind_decoder(nb::module_& engine) {
  using nb::arg;
  using Path = std::filesystem::path;
  engine.def("check_decoder_config", [](const Path& folder) {
    const hx::detail::InputFile file(folder / hx::detail::config_file);
    hx::detail::ModelConfig(hx::detail::read_fields(file)).decoder_options();
  });
  nb::class_<Decoder>(engine, "Decoder")
      .def(nb::init<const Path&, const std::optional<Path>&, bool, std::optional<bool>,
                    std::uint64_t>(),
           arg("folder"), arg("adapter").none(), arg("in_8_bits"), arg("in_bf16").none(),
           arg("seed"))
      .def_prop_ro("context", [](const Decoder& decoder) { return decoder.options().context; })
      .def_prop_ro("end_ids", [](const Decoder& decoder) { return decoder.options().end_ids; })
      .def("generate", &Decoder::generate);
}

}  // namespace bindings
