#include "accept.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/check/judge.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/equations.hpp"

namespace radiance {
namespace {

struct Entry {
  std::string op;  ///< Empty for all.
  std::string what;

  explicit Entry(const std::string& text) : what(text.substr(text.rfind(':') + 1)) {
    if (what != text) op = text.substr(0, text.rfind(':'));
  }
};

bool has_steps(const Op& op, const std::string& recipe) {
  try {
    parse_recipe(op, recipe);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

bool accepts_coarse(const Op& op, const std::vector<std::string>& accept) {
  return contains(accept, step::coarse) || contains(accept, fmt::format("{}:{}", op.name, step::coarse));
}

std::vector<Recipe> accepted_recipes(const Op& op, const std::vector<std::string>& accept) {
  std::vector<Recipe> recipes;
  for (const std::string& text : accept) {
    const Entry entry(text);
    if (entry.what != step::coarse && (entry.op.empty() ? has_steps(op, entry.what) : entry.op == op.name))
      recipes.push_back(parse_recipe(op, entry.what));
  }
  return recipes;
}

std::vector<std::string> check_accepted(const std::vector<std::string>& accept) {
  // Declaring every op takes longer than judging a small call.
  if (accept.empty()) return {};
  const Op traced = judged_by_own_graph(OpBuilder("a traced function", "", ""));
  std::vector<const Op*> ops = all_ops();
  ops.push_back(&traced);
  std::vector<std::string> unknown;
  for (const std::string& text : accept) {
    const Entry entry(text);
    const auto named = std::ranges::find(ops, entry.op, &Op::name);
    if (named == ops.end() && !entry.op.empty()) unknown.push_back(entry.op);
    if (entry.what == step::coarse && text != ":coarse") continue;
    if (named != ops.end() && !entry.what.empty()) parse_recipe(**named, entry.what);
    if (entry.what.empty() || std::ranges::none_of(ops, [&](const Op* op) { return has_steps(*op, entry.what); })) {
      throw InputError(fmt::format(
          "cannot accept '{}': give coarse, a recipe that `radiance-diff ops OP` lists, or either after OP:", text));
    }
  }
  return unknown;
}

}  // namespace radiance
