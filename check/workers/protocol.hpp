// Messages between a parent and its forked workers.
#pragma once

#include "radiance/check/verdict.hpp"

namespace radiance::protocol {

struct Request {
  std::string text;
  Index threads = 1;  ///< For the judge.
};

enum class Error : std::uint8_t { none, input, no_device, escape, other };

struct Reply {
  Verdict verdict;
  Error error = Error::none;
  std::string message;
  bool is_last = false;  ///< The worker's device is lost.
};

/// Each returns false if the other end has gone.
bool send(int socket, const Request& request);
bool send(int socket, const Reply& reply);
bool receive(int socket, Request& request);
bool receive(int socket, Reply& reply);

}  // namespace radiance::protocol
