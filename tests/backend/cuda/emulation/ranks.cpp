// A second rank: a copy of this process, with an emulated GPU of its own.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "emulator.hpp"

namespace emulator {
namespace {

std::array<std::array<int, 2>, 2> sockets;  // for each wire and rank
std::size_t own_rank = 0;

void send_all(int socket, const void* data, std::size_t bytes) {
  if (send(socket, data, bytes, MSG_NOSIGNAL) != static_cast<ssize_t>(bytes))
    violation("the other rank has ended");
}

void receive_all(int socket, void* data, std::size_t bytes) {
  if (bytes > 0 && recv(socket, data, bytes, MSG_WAITALL) != static_cast<ssize_t>(bytes))
    violation("the other rank never joins this call");
}

}  // namespace

bool on_two_ranks(const std::function<bool(int rank)>& body) {
  for (auto& pair : sockets) {
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()) != 0) violation("socketpair failed");
  }
  const pid_t child = fork();
  if (child < 0) violation("fork failed");
  own_rank = child == 0 ? 1 : 0;
  for (const auto& pair : sockets) close(pair[1 - own_rank]);
  bool passed = false;
  try {
    passed = body(static_cast<int>(own_rank));
  } catch (const std::exception& error) {
    violation(error.what());
  }
  if (child == 0) std::_Exit(passed ? EXIT_SUCCESS : EXIT_FAILURE);
  for (const auto& pair : sockets) close(pair[0]);
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0 && passed;
}

std::string swap(Wire wire, const std::string& own) {
  const int socket = sockets[static_cast<std::size_t>(wire)][own_rank];
  std::string other;
  for (std::size_t sender = 0; sender < 2; ++sender) {
    std::size_t size = own.size();
    if (sender == own_rank) {
      send_all(socket, &size, sizeof size);
      send_all(socket, own.data(), size);
    } else {
      receive_all(socket, &size, sizeof size);
      other.resize(size);
      receive_all(socket, other.data(), size);
    }
  }
  return other;
}

}  // namespace emulator
