#pragma once

// Training across processes, on either back end. Adds MPI to what expert.hpp needs.

#include "hyperexpert/expert.hpp"
#include "hyperexpert/mpi/communicator.hpp"
#include "hyperexpert/mpi/gradients.hpp"
#include "hyperexpert/mpi/rel_mse.hpp"
#include "hyperexpert/mpi/replicas.hpp"
#include "hyperexpert/mpi/session.hpp"
