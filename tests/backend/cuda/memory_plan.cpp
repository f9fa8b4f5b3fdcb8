// What `distill --model` plans to hold on a GPU.

#include "support/backend.hpp"

#include <fstream>
#include <numeric>

#include "hyperexpert/distill.hpp"
#include "io/files.hpp"

BOOST_AUTO_TEST_SUITE(gpu_memory_plan)

using Gpu = hx::CublasGpu;
using hx::Index;
using Shapes = std::map<std::string, std::vector<Index>>;

/// Gemma 4's config and tensors, in two layers.
struct Gemma {
  Index d, vocab, heads, head_dim, dense, experts, top_k, width;

  std::string config() const {
    nlohmann::json all = nlohmann::json::parse(
        files::contents(support::data_file("fixtures/folder_0.1/config.json")));
    all.erase("hyperexpert");
    all.erase("transformers_weights");
    all.update({{"hidden_size", d},
                {"vocab_size", vocab},
                {"num_attention_heads", heads},
                {"num_key_value_heads", heads / 2},
                {"head_dim", head_dim},
                {"intermediate_size", dense},
                {"num_experts", experts},
                {"top_k_experts", top_k},
                {"moe_intermediate_size", width},
                {"sliding_window", 1024},
                {"max_position_embeddings", 4096}});
    all["per_layer_config"]["1"]["head_dim"] = 2 * head_dim;
    return all.dump();
  }

  Shapes shapes() const {
    Shapes all{{"model.embed_tokens.weight", {vocab, d}}, {"model.norm.weight", {d}}};
    for (const Index layer : {0, 1}) {
      const Index dim = head_dim * (layer + 1);
      const Index keys = dim * (layer == 0 ? heads / 2 : 2);
      Shapes own{{"experts.down_proj", {experts, d, width}},
                 {"experts.gate_up_proj", {experts, 2 * width, d}},
                 {"layer_scalar", {1}},
                 {"mlp.down_proj.weight", {d, dense}},
                 {"mlp.gate_proj.weight", {dense, d}},
                 {"mlp.up_proj.weight", {dense, d}},
                 {"router.per_expert_scale", {experts}},
                 {"router.proj.weight", {experts, d}},
                 {"router.scale", {d}},
                 {"self_attn.k_norm.weight", {dim}},
                 {"self_attn.q_norm.weight", {dim}},
                 {"self_attn.k_proj.weight", {keys, d}},
                 {"self_attn.q_proj.weight", {heads * dim, d}},
                 {"self_attn.o_proj.weight", {d, heads * dim}}};
      if (layer == 0) own["self_attn.v_proj.weight"] = {keys, d};
      for (const std::string norm :
           {"input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm",
            "post_feedforward_layernorm_1", "post_feedforward_layernorm_2",
            "pre_feedforward_layernorm", "pre_feedforward_layernorm_2"}) {
        own[norm + ".weight"] = {d};
      }
      for (const auto& [name, shape] : own)
        all["model.layers." + std::to_string(layer) + "." + name] = shape;
    }
    return all;
  }
};

struct Teacher : files::Folder {
  files::Path path = folder / "teacher";

  /// With no values, the weights are a hole in their file.
  void write(const Gemma& gemma, bool with_values) {
    create_directory(path);
    put(gemma.config(), "teacher/config.json");
    nlohmann::json entries;
    Index bytes = 0;
    for (const auto& [name, shape] : gemma.shapes()) {
      const Index first = bytes;
      bytes += std::accumulate(shape.begin(), shape.end(), Index{2}, std::multiplies<>());
      entries[name] = {{"dtype", "BF16"}, {"shape", shape}, {"data_offsets", {first, bytes}}};
    }
    const std::string header = entries.dump();
    const std::uint64_t length = header.size();
    std::ofstream file(path / "model.safetensors", std::ios::binary);
    file.write(reinterpret_cast<const char*>(&length), sizeof length) << header;
    if (with_values) {
      const auto values = hx::randn<hx::EigenCpu, hx::bfloat16>({bytes / 2}, rng, 0.2);
      file.write(reinterpret_cast<const char*>(values.data()), bytes);
    }
    file.close();
    resize_file(path / "model.safetensors", sizeof length + length + bytes);
  }
};

// The plan is the same at any depth.
BOOST_FIXTURE_TEST_CASE(gemma_4_26b_fits_a_card_of_16_gb, Teacher) {
  using T = hx::bfloat16;
  namespace detail = hx::detail;
  write({2816, 262144, 16, 256, 2112, 128, 8, 704}, false);
  const detail::ModelFolder model(path);
  const hx::Shape text{4096, 1024};
  const detail::JobSizes sizes(model, model.decoder_options(), {}, text, sizeof(T), false, 1);
  const hx::DistillModelOptions options{.c = 9728, .r = 4, .b = 512, .batch = 16384};
  const auto each = detail::for_one_layer(options, sizes.training, hx::dtype_of<T>);
  detail::Method method{.survey_tokens = options.survey_tokens};
  method.students[0] =
      detail::planned_expert<Gpu, T>(detail::sizes_for(2816, 0, {}, each), each, sizes.training, 0);
  const double bytes = detail::gpu_memory<Gpu, T>(sizes, model.decoder_options(), text, method);
  BOOST_TEST_MESSAGE("planned: " << bytes);
  BOOST_TEST(bytes > 16.0 * 249e6);  // the expert's weights, gradients and optimizer
  BOOST_TEST(bytes < 15e9);          // CUDA itself takes some
}

#ifdef HX_EMULATED_CUDA

// The back end's buffers outlast a test, so this needs a process of its own.
BOOST_FIXTURE_TEST_CASE(it_is_within_a_tenth_of_what_is_held, Teacher,
                        *boost::unit_test::disabled()) {
  write({128, 2048, 4, 16, 64, 4, 2, 32}, true);
  hx::HostIds ids({6, 32});
  for (std::int32_t& id : ids.mutable_span()) id = static_cast<std::int32_t>(rng.below(2048));
  std::string notes;
  hx::distill_model<Gpu, float>(
      path, ids, folder / "out",
      {.layers = {0}, .c = 512, .r = 4, .b = 64, .steps = 2, .batch = 32, .survey_tokens = 32},
      {.on_note = [&](const std::string& text) { notes += text; }});
  const std::string before = "memory: about ";
  std::size_t digits = 0;
  const std::string rest = notes.substr(notes.find(before) + before.size());
  const double planned = std::stod(rest, &digits) * 1e6;
  BOOST_TEST_REQUIRE(rest.substr(digits, 3) == " MB");
  const auto held = static_cast<double>(emulator::counts.most_held_bytes);
  BOOST_TEST_MESSAGE("planned: " << planned << ", held: " << held);
  BOOST_TEST(std::abs(planned / held - 1) < 0.1);
}

#endif

BOOST_AUTO_TEST_SUITE_END()
