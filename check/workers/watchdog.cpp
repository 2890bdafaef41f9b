#include "watchdog.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "radiance/check/workers.hpp"

namespace radiance {
namespace {

Board* own_board = nullptr;

// The handler is reset on entry, so the signal raised here ends the process.
void note_fault(int signal, siginfo_t* details, void* /*context*/) {
  if (details->si_code > 0) own_board->fault_address = reinterpret_cast<std::intptr_t>(details->si_addr);
  std::raise(signal);
}

}  // namespace

void Board::adopt() {
  own_board = this;
  thread = gettid();
  // A stack overflow leaves the handler no room on the faulting stack.
  static std::array<std::byte, 1 << 16> spare_stack;
  const stack_t stack{.ss_sp = spare_stack.data(), .ss_size = spare_stack.size()};
  sigaltstack(&stack, nullptr);
  struct sigaction action{};
  action.sa_sigaction = note_fault;
  action.sa_flags = static_cast<int>(SA_SIGINFO | SA_ONSTACK | SA_RESETHAND);
  for (const int signal : {SIGSEGV, SIGBUS}) sigaction(signal, &action, nullptr);
}

std::string Board::describe_fault() const {
  const std::intptr_t address = fault_address;
  if (address < 0) return "";
  if (address < 1 << 20) return "through a null pointer";
  const auto distance = [&](const Area& area) {
    return std::max({area.begin - address, address - area.end + 1, std::intptr_t{0}});
  };
  const auto known = std::span(areas).first(std::min(area_count, areas.size()));
  const auto nearest = std::ranges::min_element(known, {}, distance);
  // Only with far rows or slots can an offset wrap, and so land far away.
  const auto reach = [](const Area& area) { return std::intptr_t{1} << (area.end - area.begin > 1 << 28 ? 34 : 24); };
  if (nearest == known.end() || distance(*nearest) > reach(*nearest)) return "far from every operand";
  const std::string_view name = nearest->name.data();
  if (address < nearest->begin) return fmt::format("{} bytes before the start of {}", nearest->begin - address, name);
  if (address == nearest->end) return fmt::format("just past the end of {}", name);
  if (address > nearest->end) return fmt::format("{} bytes past the end of {}", address - nearest->end, name);
  return fmt::format("in an unmapped gap of {}, {} bytes from its start", name, address - nearest->begin);
}

void set_building(bool is_building) {
  if (own_board != nullptr) own_board->is_building = is_building;
}

Watch::Watch(double work) {
  if (own_board == nullptr) return;
  own_board->work = work;
  ++own_board->watches;
}

Watch::~Watch() {
  if (own_board == nullptr) return;
  ++own_board->watches;
  own_board->area_count = 0;
}

void Watch::name(std::string_view name, const std::byte* begin, Index bytes) {
  if (own_board == nullptr || own_board->area_count == own_board->areas.size()) return;
  const auto address = reinterpret_cast<std::intptr_t>(begin);
  Board::Area& area = own_board->areas[own_board->area_count++] = {{}, address, address + bytes};
  name.copy(area.name.data(), area.name.size() - 1);
}

}  // namespace radiance
