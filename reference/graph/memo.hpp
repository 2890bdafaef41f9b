// A failing call is judged under many recipes, and many of those give one graph. What it yields is computed once.
#pragma once

#include "output.hpp"

namespace radiance {

class Memo {
 public:
  Memo(const Frame& frame, const Graph& graph, Arithmetic arithmetic);

  /// Names a part of an output of this graph.
  std::string key(std::string_view what, const Output& output, const Box& box) const;

  template <class Make>
  auto get(const std::string& key, const Make& make) const {
    using Value = decltype(make());
    if (kept_ == nullptr) return make();
    if (!kept_->contains(key)) {
      const auto made = std::make_shared<const Value>(make());
      if (kept_->size() >= most_kept) kept_->clear();
      kept_->emplace(key, made);
    }
    return Value(*static_cast<const Value*>(kept_->at(key).get()));
  }

 private:
  static constexpr std::size_t most_kept = 40;

  std::map<std::string, std::shared_ptr<const void>>* kept_;
  Random digest_;  ///< Of all that the values depend on, apart from the call.
};

}  // namespace radiance
