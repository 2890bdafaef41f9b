#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <type_traits>

namespace radiance {

/// An object that this process shares with those that it forks later. What they write outlasts their crash.
template <class T>
std::shared_ptr<T> shared_with_children() {
  static_assert(std::is_trivially_destructible_v<T>);
  void* const memory = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {new (memory) T, [](T* object) { munmap(object, sizeof(T)); }};
}

}  // namespace radiance
