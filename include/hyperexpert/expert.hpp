#pragma once

// The one include: the hyper-expert and MoE layers, the tape, losses, optimizers and the CPU back
// end. It needs Eigen and the standard library alone.

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/autodiff/tape.hpp"
#include "hyperexpert/backend/cpu.hpp"
#include "hyperexpert/core/factories.hpp"
#include "hyperexpert/nn/embedding.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"
#include "hyperexpert/nn/linear.hpp"
#include "hyperexpert/nn/moe_block.hpp"
#include "hyperexpert/ops/activation.hpp"
#include "hyperexpert/ops/arithmetic.hpp"
#include "hyperexpert/ops/check_gradients.hpp"
#include "hyperexpert/ops/cross_entropy.hpp"
#include "hyperexpert/ops/kl_divergence.hpp"
#include "hyperexpert/ops/linear.hpp"
#include "hyperexpert/ops/scale.hpp"
#include "hyperexpert/ops/squared_error.hpp"
#include "hyperexpert/ops/sum.hpp"
#include "hyperexpert/optim/adamw.hpp"
#include "hyperexpert/optim/clip.hpp"
#include "hyperexpert/optim/muon.hpp"
#include "hyperexpert/optim/schedule.hpp"
#include "hyperexpert/optim/sgd.hpp"
