#include <fmt/format.h>

#include "command.hpp"
#include "destinations.hpp"
#include "kernel_options.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/golden/naming.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

Settings by_name(const std::vector<std::string>& assignments, std::string_view flag) {
  Settings settings;
  for (const std::string& assignment : assignments) {
    const auto [entry, is_new] = settings.insert(parse_assignment(assignment));
    if (!is_new) throw InputError(fmt::format("{} {} is given twice", flag, entry->first));
  }
  return settings;
}

Tensors read_operands(const std::vector<std::string>& assignments, const std::string& side) {
  Tensors tensors;
  for (const auto& entry : by_name(assignments, "--" + side)) {
    const std::string& name = entry.first;
    tensors[name] = naming(fmt::format("--{} {}={}", side, name, entry.second),
                           [&] { return read_tensor(entry.second, {fmt::format("{}s/{}", side, name), name}); });
  }
  return tensors;
}

struct PackCommand {
  std::string op, path;
  std::vector<std::string> inputs, outputs, params, strides, meta;
  bool force = false;

  Shape checked_strides(const Capture& capture, const std::string& name, const std::string& text) const {
    const Tensors& group = capture.inputs.contains(name) ? capture.inputs : capture.outputs;
    if (!group.contains(name)) throw InputError(fmt::format("--strides {} names no --input or --output", name));
    Shape values = parse_integers(text, "each of --strides " + name);
    if (std::ssize(values) != group.at(name).rank()) {
      throw InputError(
          fmt::format("--strides {} needs one stride for each axis of {}", name, to_string(group.at(name).shape)));
    }
    return values;
  }

  int operator()() const {
    find_op(op);
    std::vector<std::string> sources = inputs;
    sources.insert(sources.end(), outputs.begin(), outputs.end());
    const Existing existing = prepare_capture(path, force, sources);
    Capture capture{op, by_name(params, "--param"), by_name(meta, "--meta"), read_operands(inputs, "input"),
                    read_operands(outputs, "output")};
    for (const auto& [name, text] : by_name(strides, "--strides")) {
      capture.strides[name] = checked_strides(capture, name, text);
    }
    Capture packed = recorded_call(capture).capture();
    // A default is not written, so that a failure can say that it was assumed.
    std::erase_if(packed.params, [&](const auto& param) { return !gives_param(capture, param.first); });
    write_capture(packed, path, existing);
    fmt::print("wrote {}\n", printable(path));
    return 0;
  }
};

}  // namespace

void add_pack(const Command& root) {
  const Command command = root.subcommand("pack", "Assemble a capture from loose tensors");
  declare_op_plugin(command);
  const auto pack = std::make_shared<PackCommand>();
  command.option("--op", pack->op, "The op that was called", true);
  command.option("--input", pack->inputs,
                 "NAME=FILE[:KEY][:DTYPE] from HDF5, safetensors, npy or npz, or NAME=FILE:DTYPE:SHAPE from raw bytes");
  command.option("--output", pack->outputs, "The same for an output. A state is both an input and an output");
  command.option("--param", pack->params, "NAME=VALUE: a scalar of the op");
  command.option("--strides", pack->strides, "NAME=8192,1: the strides that the kernel saw, in elements");
  command.option("--meta", pack->meta, "NAME=VALUE: provenance");
  command.option("-o,--out", pack->path, "The capture to write: safetensors if it ends so, else HDF5", true);
  command.flag("--force", pack->force, "Replace the file if it exists");
  command.action([pack] { return (*pack)(); });
}

}  // namespace radiance::cli
