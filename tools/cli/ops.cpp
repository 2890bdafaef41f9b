// Describes the catalogue. `ops --all` is docs/ops.md.
#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "kernel_options.hpp"
#include "radiance/check/report.hpp"
#include "radiance/core/recipe.hpp"
#include "radiance/fixtures/case.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

struct Family {
  std::string title;
  std::vector<std::string> patterns;  // An op belongs to the first family that has a pattern for its name.
  std::vector<const Op*> ops;
};

std::vector<Family> families() {
  std::vector<Family> all{
      {"Embedding and sampling", {"embedding", "argmax", "top_*"}, {}},
      {"Norms and activations", {"*norm", "act_and_mul"}, {}},
      {"Rotary positions", {"*rope"}, {}},
      {"Quantisers", {"*quant*"}, {}},
      {"Linear layers", {"*_gem[mv]"}, {}},
      {"Attention", {"*attention*", "kv_*"}, {}},
      {"Mixture of experts", {"moe_*"}, {}},
      {"Causal convolution", {"causal_conv*"}, {}},
      {"Gated delta net", {"gdn_*"}, {}},
      {"Other ops", {"*"}, {}},
  };
  for (const Op* op : all_ops()) {
    const auto fits = [op](const std::string& pattern) { return fnmatch(pattern.c_str(), op->name.c_str(), 0) == 0; };
    const auto has_op = [&](const Family& family) { return std::ranges::any_of(family.patterns, fits); };
    std::ranges::find_if(all, has_op)->ops.push_back(op);
  }
  std::erase_if(all, [](const Family& family) { return family.ops.empty(); });
  return all;
}

std::string distinct(const std::vector<std::string>& values) {
  std::vector<std::string> seen;
  for (const std::string& value : values) {
    if (!contains(seen, value)) seen.push_back(value);
  }
  return join(seen, ", ");
}

void print_operands(const Op& op) {
  constexpr std::array kinds{"input", "output", "state"};
  constexpr std::array strides{"dense", "pitched", "transposable", "any"};
  fmt::print("| Operand | Kind | Shape | Format | Strides | Meaning |\n|---|---|---|---|---|---|\n");
  for (const OperandSpec& operand : op.operands) {
    std::vector<std::string> shapes;
    shapes.reserve(operand.forms.size());
    for (const Form& form : operand.forms) {
      if (!contains(shapes, to_string(op, form))) shapes.push_back(to_string(op, form));
    }
    const std::string kind =
        (operand.optional ? "optional " : "") + std::string(kinds.at(static_cast<std::size_t>(operand.direction)));
    fmt::print("| `{}` | {} | {} | {} | {} | {} |\n", operand.name, kind, join(shapes, " or "), operand.format,
               strides.at(static_cast<std::size_t>(operand.strides)), operand.doc);
  }
}

void print_settings(const Op& op) {
  fmt::print("\n| Setting | Generated values | Meaning |\n|---|---|---|\n");
  for (const AxisSpec& axis : op.axes) {
    if (axis.is_free())
      fmt::print("| `{}` | {} to {}{} | {} |\n", axis.name, axis.min, axis.max,
                 axis.rule ? ", and " + axis.rule->text : "", axis.doc);
  }
  for (const SettingSpec& spec : setting_specs(op)) {
    if (!spec.range.empty()) fmt::print("| `{}` | {} | {} |\n", spec.name, spec.range, spec.doc);
  }
  const auto drawn = [defaults = op.opt_in_defaults()](const auto& spec) {
    const auto only = defaults.find(spec.name);
    return only == defaults.end() ? distinct(spec.values)
                                  : only->second.front() + ", unless the kernel declares others";
  };
  for (const ChoiceSpec& choice : op.choices)
    fmt::print("| `{}` | {} | {} |\n", choice.name, drawn(choice), choice.doc);
  for (const ParamSpec& param : op.params) {
    fmt::print("| `{}` | {} | Parameter, by default {}. {} |\n", param.name, drawn(param), param.values.front(),
               param.doc);
  }
  std::vector<std::string> derived;
  for (const AxisSpec& axis : op.axes) {
    if (!axis.is_free()) derived.push_back(fmt::format("`{}` ({})", axis.name, axis.doc));
  }
  if (!derived.empty()) fmt::print("\nOther axes: {}.\n", join(derived, "; "));
}

void print_steps(const std::vector<StepSpec>& steps) {
  if (!steps.empty()) fmt::print("\n");
  for (const StepSpec& step : steps) fmt::print("- `{}`: {}\n", step.name, step.doc);
}

void print_op(const Op& op) {
  fmt::print("### {}\n\n{}\n\n```\n{}\n```\n\n", op.name, op.summary, op.formula);
  print_operands(op);
  print_settings(op);
  fmt::print("\nRecipes accepted by default, with either tie rule: `{}`.\n", join(op.recipes, "`, `"));
  print_steps(op.steps);
}

void print_common(const Op& op) {
  fmt::print(
      "\n## Common settings\n\nAn op has those that apply to its operands.\n\n| Setting | Meaning |\n|---|---|\n| "
      "`OPERAND.layout` | How the operand lies in memory "
      "|\n");
  for (const SettingSpec& spec : setting_specs(op)) {
    const bool is_own = !spec.range.empty() || op.find_axis(spec.name) || op.find_param(spec.name) != nullptr ||
                        std::ranges::count(op.choices, spec.name, &ChoiceSpec::name) > 0;
    if (is_own || spec.name.ends_with(".layout")) continue;
    fmt::print("| `{}` | {}{} |\n", spec.name, spec.doc, spec.values.empty() ? "" : ": " + distinct(spec.values));
  }
  fmt::print(
      "\nStrides are generated as servers have them. A pitched operand has free outer strides and a contiguous last "
      "axis, a transposable one may also have its last two axes swapped, and any includes a step in the last axis.\n");
  fmt::print("\nRecipe steps:\n");
  print_steps(common_steps());
}

void print_catalogue() {
  fmt::print(
      "# The op catalogue\n\nGenerated by `radiance-diff ops --all`. A format that names a setting takes that "
      "setting's value in generated cases; a capture may use bf16, f16 or f32. Further settings and recipe steps are "
      "[common settings](#common-settings).\n\n| Family | Ops |\n|---|---|\n");
  for (const Family& family : families()) {
    std::vector<std::string> links;
    links.reserve(family.ops.size());
    for (const Op* op : family.ops) links.push_back(fmt::format("[{0}](#{0})", op->name));
    fmt::print("| {} | {} |\n", family.title, join(links, ", "));
  }
  for (const Family& family : families()) {
    fmt::print("\n## {}\n", family.title);
    for (const Op* op : family.ops) {
      fmt::print("\n");
      print_op(*op);
    }
  }
  print_common(*all_ops().front());
}

int describe_ops(const std::string& name, bool in_full) {
  if (!name.empty()) {
    print_op(find_op(name));
    print_common(find_op(name));
  } else if (in_full) {
    print_catalogue();
  } else {
    for (const Op* op : all_ops()) fmt::print("{:<23} {}\n", op->name, op->summary);
  }
  return 0;
}

int list_kernels(const KernelOptions& options) {
  const Backend backend = options.open();
  for (const Kernel& kernel : backend.kernels) {
    const std::string laws = kernel.laws.empty() ? "" : "; laws " + join(kernel.laws, ", ");
    fmt::print("{:<34} op {}; recipe {}{}\n", printable(kernel.name), kernel.op,
               kernel.recipe.empty() ? "any known" : printable(kernel.recipe), printable(laws));
  }
  fmt::print("{} kernels on {}\n", backend.kernels.size(), backend.device->description());
  return 0;
}

}  // namespace

void add_ops(const Command& root) {
  const Command ops = root.subcommand("ops", "Describe the catalogue, or one op");
  declare_op_plugin(ops);
  const auto chosen = std::make_shared<std::pair<std::string, bool>>();
  ops.option("op", chosen->first, "The op to describe");
  ops.flag("--all", chosen->second, "Describe every op in full, as Markdown");
  ops.action([chosen] { return describe_ops(chosen->first, chosen->second); });

  const Command kernels = root.subcommand("kernels", "List the kernels");
  const auto options = std::make_shared<KernelOptions>();
  options->declare(kernels);
  kernels.action([options] { return list_kernels(*options); });
}

}  // namespace radiance::cli
