#pragma once

// For a program that links hyperexpert::compiled, which includes this before anything else. The
// CPU's decoder in float and bfloat16 is then compiled once, in that library.

#include "hyperexpert/decoder.hpp"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are keywords and types

/// With `extern template` it declares them, and with `template` it compiles them. Only what is not
/// inline stays out of a program.
#define HX_HEAVY_TEMPLATES(KIND, T)                                                                \
  namespace hyperexpert {                                                                          \
  KIND void run<EigenCpu>(const Products<T>&);                                                     \
  KIND class DecoderLayer<EigenCpu, T>;                                                            \
  KIND class Decoder<EigenCpu, T>;                                                                 \
  KIND Decoder<EigenCpu, T> load_decoder<EigenCpu, T>(const std::filesystem::path&,                \
                                                      const LoadOptions&);                         \
  KIND SavedFolder save_decoder(const std::filesystem::path&, const Decoder<EigenCpu, T>&,         \
                                const SaveOptions&);                                               \
  KIND void add_lora(Decoder<EigenCpu, T>&, const LoraOptions&, Rng&);                             \
  KIND void merge_lora(Decoder<EigenCpu, T>&);                                                     \
  KIND void load_adapter(const std::filesystem::path&, Decoder<EigenCpu, T>&);                     \
  KIND void save_adapter(const std::filesystem::path&, const Decoder<EigenCpu, T>&,                \
                         const SaveAdapterOptions&);                                               \
  KIND AdamW::AdamW(const Decoder<EigenCpu, T>&, const AdamWOptions&);                             \
  KIND GradientNorm clip_grad_norm(const Decoder<EigenCpu, T>&, double);                           \
  KIND void save_checkpoint(const std::filesystem::path&, const Decoder<EigenCpu, T>&, Optimizer&, \
                            const TrainingState&);                                                 \
  KIND TrainingState load_checkpoint(const std::filesystem::path&, const Decoder<EigenCpu, T>&,    \
                                     Optimizer&, const Metadata&);                                 \
  KIND Examples read_examples(const std::filesystem::path&, const Decoder<EigenCpu, T>&);          \
  }

/// The same for those of tune.hpp, which declares them.
#define HX_HEAVY_LOOPS(KIND, T)                                                       \
  namespace hyperexpert {                                                             \
  KIND std::optional<MetricsLog> run_steps(const Decoder<EigenCpu, T>&, Optimizer&,   \
                                           const StepPlan&, const RunContext&);       \
  KIND double backpropagate(const Decoder<EigenCpu, T>&, GrowingTape<EigenCpu>&,      \
                            std::span<const Example>, Index, const Communicator&);    \
  KIND double mean_loss(const Decoder<EigenCpu, T>&, std::span<const Example>, Index, \
                        const Communicator&);                                         \
  }

/// The same for those that both scalar types use.
#define HX_HEAVY_SHARED(KIND)                                                                  \
  namespace hyperexpert {                                                                      \
  KIND void for_each_element<EigenCpu>(Index, const detail::Seed<float>&);                     \
  KIND void for_each_element<EigenCpu>(Index, const detail::AddToTotal&);                      \
  KIND void detail::convert<EigenCpu>(float*, const bfloat16*, Index);                         \
  KIND std::vector<PackedRow<EigenCpu>> pack<EigenCpu>(std::span<const Example>, Index);       \
  KIND Tensor<EigenCpu, std::int32_t> read_ids<EigenCpu>(const std::filesystem::path&, Index); \
  KIND Tensor<EigenCpu, std::int32_t> read_ids<EigenCpu>(const std::filesystem::path&,         \
                                                         const DecoderOptions&, Index);        \
  }

// NOLINTEND(bugprone-macro-parentheses)

HX_HEAVY_TEMPLATES(extern template, float)
HX_HEAVY_TEMPLATES(extern template, bfloat16)
HX_HEAVY_SHARED(extern template)
