// Runs under mpirun, as three ranks.

#include <thread>

#include "hyperexpert/micro_deepseek.hpp"
#include "hyperexpert/mpi.hpp"
#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(three_ranks)

using B = support::Backend;
using support::values;

hx::Communicator world;

struct Session {
  hx::MpiSession session;
  Session() { world = session.world(); }
};

BOOST_TEST_GLOBAL_FIXTURE(Session);

std::uint64_t seed_of_rank() { return static_cast<std::uint64_t>(world.rank()); }

template <class M>
std::vector<double> weights(const M& module) {
  std::vector<double> all;
  hx::for_each_parameter(module, [&](std::string_view /*name*/, const auto& parameter) {
    for (const double value : values(parameter)) all.push_back(value);
  });
  return all;
}

bool equal_on_all_ranks(const std::vector<double>& own) {
  std::vector<double> first = own;
  world.broadcast(std::span(first));
  return !world.any(first != own);
}

/// Trains on batches that divide unevenly, and on some that leave ranks with nothing.
/// backward(model, ranks, batch, data) returns this rank's term of the loss.
template <class M, class Backward>
void check_same_as_one_process(const typename M::Options& options, const Backward& backward) {
  std::vector<double> results[2];
  std::vector<double> losses[2];
  for (const bool is_split : {false, true}) {
    const hx::Communicator ranks = is_split ? world : hx::Communicator();
    hx::Rng rng(is_split ? seed_of_rank() : 0);
    const M model(options, rng);
    hx::broadcast_parameters(ranks, model);
    hx::AdamW optimizer(model, {.lr = 1e-2, .eps = 1e-4, .weight_decay = 0.1});
    hx::Rng data(7);
    for (const hx::Index batch : {8, 1, 2, 7, 1, 4}) {
      optimizer.zero_grad();
      losses[is_split].push_back(ranks.sum(backward(model, ranks, batch, data)));
      hx::all_reduce_gradients(ranks, model, 1000);
      losses[is_split].push_back(hx::clip_grad_norm(model, 0.5));
      optimizer.step();
    }
    results[is_split] = weights(model);
  }
  BOOST_TEST(support::distance(losses[1], losses[0]) < 5e-6);
  BOOST_TEST(support::distance(results[1], results[0]) < 5e-6);
  BOOST_TEST(equal_on_all_ranks(results[1]));
}

BOOST_AUTO_TEST_CASE(groups_split_and_sum) {
  BOOST_TEST_REQUIRE(world.size() == 3);
  const hx::Communicator half = world.split(world.rank() % 2);
  BOOST_TEST(half.rank() == world.rank() / 2);
  BOOST_TEST(half.sum(world.rank() + 1) == (world.rank() == 1 ? 2 : 4));
  BOOST_TEST(world.node().rank() == world.rank());
  BOOST_TEST((world.any(world.rank() == 2) && !world.any(false)));
  std::int64_t large[] = {std::int64_t{1} << 60, world.rank()};
  world.sum(std::span(large));
  BOOST_TEST((large[0] == std::int64_t{3} << 60 && large[1] == 3));
  BOOST_TEST(world.share(8).first == 3 * world.rank());
  BOOST_TEST(world.share(8).count == (world.rank() < 2 ? 3 : 2));
}

BOOST_AUTO_TEST_CASE(the_expert_ends_with_the_weights_of_one_process) {
  using Expert = hx::GemmaHyperExpert<B, float>;
  hx::Tape<B, Expert::tape_nodes + 1> tape;
  // The generators are large enough to be summed in place.
  check_same_as_one_process<Expert>(
      {.d = 96, .c = 130, .r = 3, .b = 5},
      [&](const Expert& expert, const hx::Communicator& ranks, hx::Index batch, hx::Rng& data) {
        const auto [first, count, fraction] = ranks.share(batch);
        const auto x = hx::randn<B, float>({batch, 96}, data).slice(first, first + count);
        const auto y = hx::randn<B, float>({batch, 96}, data).slice(first, first + count);
        tape.clear();
        const auto loss = hx::rel_mse(tape, expert(tape, x), y, ranks);
        tape.backward(loss);
        return loss.item();
      });
  const hx::Tensor<B, float> zero({2, 3});
  support::check_error([&] { hx::rel_mse(tape, zero, zero, world); }, {"on all ranks", "zero"});
}

BOOST_AUTO_TEST_CASE(the_language_model_ends_with_the_weights_of_one_process) {
  using Model = hx::MicroDeepSeek<B, float>;
  hx::Tape<B, Model::tape_nodes(2) + 1> tape;
  // With two tokens a sequence and eight experts, many get tokens on one rank or on none.
  check_same_as_one_process<Model>(
      {.vocab_size = 11, .block_size = 2, .n_embd = 8, .dropout = 0, .num_experts = 8},
      [&](const Model& model, const hx::Communicator& ranks, hx::Index batch, hx::Rng& data) {
        const hx::Share share = ranks.share(batch);
        const auto draw = [&] {
          std::vector<std::int32_t> ids(static_cast<std::size_t>(2 * batch));
          for (std::int32_t& id : ids) id = static_cast<std::int32_t>(data.below(11));
          return hx::Tensor<B, std::int32_t>({batch, 2}, ids)
              .slice(share.first, share.first + share.count);
        };
        const auto ids = draw();
        const auto targets = draw();
        if (share.count == 0) return 0.0F;
        tape.clear();
        const auto loss = hx::scale(tape, model(tape, ids, targets).loss, share.fraction);
        tape.backward(loss);
        return loss.item();
      });
}

template <class T>
struct Parts {
  hx::Parameter<B, T> everywhere{hx::zeros<B, T>({5})};
  hx::Parameter<B, T> on_one{hx::zeros<B, T>({1})};
  hx::Parameter<B, T> nowhere{hx::zeros<B, T>({1})};
  hx::Tensor<B, T> buffer = hx::full<B, T>({1}, world.rank());

  void visit(auto&& member) const {
    member("everywhere", everywhere);
    member("on_one", on_one);
    member("nowhere", nowhere);
    member("buffer", buffer);
  }
};

BOOST_AUTO_TEST_CASE_TEMPLATE(gradients_sum_wide_and_buffers_average, T, support::Scalars) {
  Parts<T> parts;
  const auto give = [](hx::Parameter<B, T>& parameter, double value) {
    parameter.grad_sink();
    parameter.grad().assign(hx::full<B, T>(parameter.shape(), value));
  };
  give(parts.everywhere, world.rank() == 1 ? 256 : 1);  // in bfloat16, 256 + 1 is 256
  give(parts.on_one, 3);
  if (world.rank() != 2) parts.on_one.zero_grad();
  hx::all_reduce_gradients(world, parts, 16);
  BOOST_TEST((values(parts.everywhere.grad()) == std::vector<double>(5, 258)));
  BOOST_TEST(parts.on_one.grad().item() == 3);
  BOOST_TEST(!parts.nowhere.has_grad());
  hx::average_buffers(world, parts);
  BOOST_TEST(parts.buffer.item() == 1);

  const auto version = parts.everywhere.value().version();
  hx::broadcast_parameters(world, parts);
  BOOST_TEST(parts.everywhere.value().version() == version);  // so master copies survive it
}

BOOST_AUTO_TEST_CASE(ranks_drop_differently_and_models_must_match) {
  hx::Rng rng(1);
  const hx::Dropout<B, float> dropout({.p = 0.5}, rng);
  hx::Tape<B, 1> tape;
  const auto mask = [&] { return values(dropout(tape, hx::full<B, float>({64}, 1))); };
  BOOST_TEST(equal_on_all_ranks(mask()));
  hx::broadcast_parameters(world, dropout);
  BOOST_TEST(!equal_on_all_ranks(mask()));

  const hx::Linear<B, float> odd({2, world.rank() == 1 ? 3 : 2}, rng);
  support::check_error([&] { hx::broadcast_parameters(world, odd); }, {"on 1 of 3 ranks"});
}

BOOST_AUTO_TEST_CASE(the_thread_level_that_mpi_grants_is_kept_to) {
  support::check_error([] { hx::detail::require_mpi_allows_threads(MPI_THREAD_SINGLE); },
                       {"MPI_THREAD_SINGLE"});
  int level = 0;
  MPI_Query_thread(&level);
  std::string message;
  std::thread([&] {
    try {
      world.sum(1.0);
    } catch (const hx::Error& error) {
      message = error.what();
    }
  }).join();
  BOOST_TEST((message.find("thread that started it") != std::string::npos) ==
             (level < MPI_THREAD_SERIALIZED));
}

BOOST_AUTO_TEST_SUITE_END()
