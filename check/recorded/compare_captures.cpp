#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "loose_tensors.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

template <class Map>
std::set<std::string> keys_of(const Map& left, const Map& right) {
  std::set<std::string> keys;
  for (const Map* map : {&left, &right}) {
    for (const auto& entry : *map) keys.insert(entry.first);
  }
  return keys;
}

const Tensor* find(const Tensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

// Kernels take their scalars as f32.
bool is_same_scalar(const std::string& left, const std::string& right) {
  char* left_end = nullptr;
  char* right_end = nullptr;
  const bool are_equal = std::strtof(left.c_str(), &left_end) == std::strtof(right.c_str(), &right_end);
  return left == right || (are_equal && *left_end == '\0' && *right_end == '\0');
}

// What may hold anything. So may what the call neither reads nor changes, which earlier requests left there.
Usage free_parts(const Call& call, Operand operand, bool is_input) {
  const Usage read = reads_of(call, operand);
  Usage usage = is_input ? read : writes_of(call, operand);
  const Tensor* const before = call.input(operand);
  for (Index entry = 0; entry < std::ssize(usage.uses); ++entry) {
    if (usage.uses[entry] != Use::kept || read.uses[entry] != Use::free) continue;
    if (before == nullptr ||
        same_bits(before->slice(usage.axis, entry, 1), call.output(operand)->slice(usage.axis, entry, 1)))
      usage.uses[entry] = Use::free;
  }
  return usage;
}

std::string summary_of(const Difference& difference, const CompareOptions& options) {
  if (!difference.mismatch.empty()) return difference.mismatch;
  const bool has_limit = options.max_ulp && is_float(difference.format);
  return fmt::format("{} of {} elements differ{}{}", difference.beyond_limit, difference.compared,
                     has_limit ? fmt::format(" by more than {} ULPs", *options.max_ulp) : "",
                     difference.nan_mismatches > 0
                         ? fmt::format(", {} of them as NaN against a number", difference.nan_mismatches)
                         : "");
}

class CapturePair {
 public:
  CapturePair(const Capture& left, const Capture& right, const CompareOptions& options)
      : left_(&left), right_(&right), options_(options), result_{.op = left.op, .recorded = true, .meta = left.meta} {
    if (left.op != right.op) differ("op", fmt::format("A is a call of '{}', B of '{}'", left.op, right.op));
    if (left.op != right.op || left.op.empty()) return;
    try {
      calls_.reserve(2);
      for (const Capture* capture : {&left, &right}) calls_.push_back(recorded_call(*capture));
      left_ = &calls_[0].capture();
      right_ = &calls_[1].capture();
    } catch (const InputError& error) {
      result_.verdict.notes.push_back(
          fmt::format("compared as plain tensors, pad rows included, since {} cannot be "
                      "judged: {}",
                      calls_.empty() ? "A" : "B", error.what()));
      calls_.clear();
    }
  }

  Result compare() && {
    for (const std::string& key : keys_of(left_->outputs, right_->outputs)) compare_operand(key, false);
    compare_pool_rests();
    const std::size_t output_findings = result_.verdict.findings.size();
    for (const std::string& key : keys_of(left_->inputs, right_->inputs)) compare_operand(key, true);
    compare_params();
    std::vector<std::string> inputs;
    for (const Finding& finding : std::span(result_.verdict.findings).subspan(output_findings))
      inputs.push_back(finding.operand);
    result_.bad_input = join(inputs, ", ");
    if (!result_.verdict.is_wrong() && std::ranges::none_of(result_.differences, &Difference::compared)) {
      result_.verdict.status = Status::inconclusive;
      result_.verdict.notes.emplace_back("there is no element to compare");
    }
    return std::move(result_);
  }

 private:
  void differ(const std::string& operand, const std::string& summary, Index count = 0) {
    result_.verdict.add({"differs", operand, summary, Basis::exact, count});
  }

  void compare_operand(const std::string& key, bool is_input) {
    const Tensor* const left = find(is_input ? left_->inputs : left_->outputs, key);
    const Tensor* const right = find(is_input ? right_->inputs : right_->outputs, key);
    const std::optional<Operand> operand = calls_.empty() ? std::nullopt : calls_[0].op().find_operand(key);
    // An output's earlier contents are usually uninitialised memory.
    if (is_input && operand && calls_[0].op()[*operand].direction == Direction::output) return;
    Difference difference;
    std::string note;
    if (left == nullptr || right == nullptr) {
      difference.mismatch = fmt::format("it is missing from {}", left == nullptr ? "A" : "B");
    } else if (operand && left->shape == right->shape) {
      difference = compare_tensors(*left, *right, options_, free_on_both_sides(*operand, is_input));
      name_axes(difference, *operand, *left);
    } else {
      difference = compare_loose_tensors(*left, *right, options_, note);
    }
    difference.name = left_->op.empty() ? key : (is_input ? "inputs/" : "outputs/") + key;
    if (difference.mismatch.empty() && left->format != right->format) {
      result_.verdict.notes.push_back(fmt::format("{} is {} in A and {} in B, so values were compared",
                                                  difference.name.empty() ? "the tensor" : difference.name,
                                                  name(left->format), name(right->format)));
    }
    if (!note.empty()) result_.verdict.notes.push_back(difference.name.empty() ? note : difference.name + ": " + note);
    CellMap map = std::exchange(difference.map, {});
    if (!difference.matches()) {
      differ(difference.name, summary_of(difference, options_), difference.beyond_limit);
      // Inputs that differ are many, and say only that it began earlier.
      if (!is_input) result_.verdict.findings.back().map = std::move(map);
    }
    result_.differences.push_back(std::move(difference));
  }

  Usage free_on_both_sides(Operand operand, bool is_input) const {
    Usage usage = free_parts(calls_[0], operand, is_input);
    const Usage other = free_parts(calls_[1], operand, is_input);
    for (std::size_t entry = 0; entry < usage.uses.size(); ++entry) {
      if (other.uses[entry] != Use::free) usage.uses[entry] = Use::used;
    }
    return usage;
  }

  void name_axes(Difference& difference, Operand operand, const Tensor& tensor) const {
    const Call& call = calls_[0];
    for (std::optional<ElementPair>* pair : {&difference.first, &difference.worst}) {
      if (*pair) (*pair)->place = describe_place(call, operand, (*pair)->index);
    }
    if (tensor.rank() == 0 || is_packed(tensor.format)) return;
    std::vector<std::string> items;
    for (const Axis axis : call.form(operand).axes) items.push_back(call.op()[axis].item);
    for (CellMap* map : {&difference.map, &difference.heat}) {
      if (map->cells.empty()) continue;
      map->row_label = (left_->pool_rests.contains(call.op()[operand].name) ? "kept " : "") + items.front();
      map->column_label = join({items.begin() + 1, items.end()}, " x ");
      if (tensor.rank() > 2) map->column_group = map->column_extent / tensor.shape[1];
    }
  }

  void compare_pool_rests() {
    for (const std::string& pool : keys_of(left_->pool_rests, right_->pool_rests)) {
      const auto changed = [&](const Capture& capture) {
        const auto rest = capture.pool_rests.find(pool);
        return rest != capture.pool_rests.end() && rest->second.checksum_before != rest->second.checksum_after;
      };
      if (changed(*left_) == changed(*right_)) continue;
      differ("the rest of " + pool,
             fmt::format("only {} wrote to a slot that is not in use", changed(*left_) ? "A" : "B"));
    }
  }

  void compare_params() {
    for (const std::string& key : keys_of(left_->params, right_->params)) {
      const auto value = [&](const Capture& capture) {
        return capture.params.contains(key) ? capture.params.at(key) : "absent";
      };
      if (!is_same_scalar(value(*left_), value(*right_)))
        differ("params/" + key, fmt::format("it is {} in A and {} in B", value(*left_), value(*right_)));
    }
  }

  const Capture* left_;
  const Capture* right_;
  const CompareOptions& options_;
  std::vector<Call> calls_;  // Both sides, or neither.
  Result result_;
};

}  // namespace

Result compare_captures(const Capture& left, const Capture& right, const CompareOptions& options) {
  const bool are_lone_tensors =
      left.op.empty() && right.op.empty() && left.outputs.size() == 1 && right.outputs.size() == 1;
  if (!are_lone_tensors) return CapturePair(left, right, options).compare();
  // Their keys need not agree.
  const auto unnamed = [](const Capture& capture) {
    return Capture{.outputs = {{"", capture.outputs.begin()->second}}};
  };
  return CapturePair(unnamed(left), unnamed(right), options).compare();
}

}  // namespace radiance
