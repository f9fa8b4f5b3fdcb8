#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "hyperexpert/models/decoder_layer.hpp"

namespace hyperexpert {

struct DecoderOptions {
  Index vocab_size = 0;
  Index n_embd = 0;
  std::vector<DecoderLayerOptions> layers{};
  double eps = 1e-6;  // of the last norm
  double norm_offset = 0;
  bool tied_head = false;  // whether the head is the token embedding
  double embedding_multiplier = 1;
  double logit_multiplier = 1;
  double logit_cap = 0;      // see soft_cap; 0 is none
  Index padding_id = -1;     // its embedding gets no gradient as an input
  Index start_id = -1;       // what a text begins with, where the model has such a token
  bool needs_start = false;  // whether it fails on a text with no such start
  std::vector<Index> end_ids{};
  Index context = 0;  // the positions that it was made for, which nothing enforces; 0 is unknown
  std::string untrainable{};  // if not empty, why a tape in training is refused
  std::string unknown_end{};  // if not empty, why `end_ids` may lack some
};

}  // namespace hyperexpert
