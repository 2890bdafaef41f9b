#include "protocol.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "radiance/check/json.hpp"

namespace radiance::protocol {
namespace {

// It comes before each message's text.
struct Header {
  std::size_t bytes = 0;
  Index threads = 1;
  Error error = Error::none;
  bool is_last = false;
};

template <class Transfer>
bool transfer_all(char* data, std::size_t bytes, Transfer transfer) {
  while (bytes > 0) {
    const ssize_t done = transfer(data, bytes);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    data += done;
    bytes -= done;
  }
  return true;
}

bool send_message(int socket, Header header, const std::string& text) {
  header.bytes = text.size();
  std::string packet = std::string(reinterpret_cast<const char*>(&header), sizeof header) + text;
  return transfer_all(packet.data(), packet.size(),
                      [&](char* data, std::size_t bytes) { return ::send(socket, data, bytes, MSG_NOSIGNAL); });
}

bool receive_message(int socket, Header& header, std::string& text) {
  const auto take = [&](char* data, std::size_t bytes) { return recv(socket, data, bytes, 0); };
  if (!transfer_all(reinterpret_cast<char*>(&header), sizeof header, take)) return false;
  text.resize(header.bytes);
  return transfer_all(text.data(), text.size(), take);
}

}  // namespace

bool send(int socket, const Request& request) {
  return send_message(socket, {.threads = request.threads}, request.text);
}

bool send(int socket, const Reply& reply) {
  return send_message(socket, {.error = reply.error, .is_last = reply.is_last},
                      reply.error == Error::none ? to_json(Result{.verdict = reply.verdict}) : reply.message);
}

bool receive(int socket, Request& request) {
  Header header;
  if (!receive_message(socket, header, request.text)) return false;
  request.threads = header.threads;
  return true;
}

bool receive(int socket, Reply& reply) {
  Header header;
  if (!receive_message(socket, header, reply.message)) return false;
  reply.error = header.error;
  reply.is_last = header.is_last;
  if (reply.error == Error::none) reply.verdict = result_from_json(reply.message).verdict;
  return true;
}

}  // namespace radiance::protocol
