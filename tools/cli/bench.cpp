// Times kernels as a server runs them: under graph replay, on buffers that are not in cache.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>

#include "kernel_options.hpp"
#include "radiance/check/execute.hpp"
#include "radiance/check/report.hpp"
#include "radiance/core/error.hpp"
#include "radiance/core/usage.hpp"
#include "radiance/golden/destination.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

// Well past the largest last-level caches: 50 MB on an H100, 64 MB on gfx1201.
constexpr Index rotated_bytes = Index{256} << 20;
constexpr Index most_copies = 128;
constexpr Index rounds = 7;

// What the op must read and write.
Index bytes_moved(const Call& call) {
  const auto used_bytes = [](const Tensor& tensor, const Usage& usage) {
    if (usage.uses.empty()) return tensor.bytes();
    return tensor.bytes() / std::ssize(usage.uses) * std::ranges::count(usage.uses, Use::used);
  };
  Index bytes = 0;
  for (const auto& [name, tensor] : call.capture().inputs) {
    const Operand operand = call.op().find_operand(name).value();
    if (call.op()[operand].direction != Direction::output) bytes += used_bytes(tensor, reads_of(call, operand));
    if (call.op()[operand].direction != Direction::input) bytes += used_bytes(tensor, writes_of(call, operand));
  }
  return bytes;
}

std::vector<Launch> copies_on_device(const Fixture& fixture, const Kernel& kernel, Device& device, Index count,
                                     std::shared_ptr<std::byte>& scratch) {
  const std::vector<Buffer> buffers = place(fixture);
  std::vector<Launch> launches(count, {.params = fixture.call.capture().params, .stream = device.stream()});
  for (Launch& launch : launches) {
    for (const Buffer& buffer : buffers) {
      const std::shared_ptr<std::byte> memory = device.allocate(buffer.image.bytes());
      device.upload(memory.get(), buffer.image.data, buffer.image.bytes());
      launch.operands[fixture.call.op()[buffer.operand].name] = buffer.view_at(memory.get(), memory);
    }
    if (kernel.scratch_bytes && !scratch) scratch = device.allocate(std::max<Index>(kernel.scratch_bytes(launch), 1));
    launch.scratch = scratch.get();
  }
  device.synchronize();
  return launches;
}

// The median of several rounds, each long enough that starting and awaiting it cost under a percent.
double microseconds_per_launch(const Fixture& fixture, const Kernel& kernel, Device& device) {
  const bool is_emulated = device.backend() == "emulator";
  const Index copies =
      is_emulated ? 1 : std::clamp<Index>(ceil_div(rotated_bytes, bytes_moved(fixture.call) + 1), 2, most_copies);
  std::shared_ptr<std::byte> scratch;
  const std::vector<Launch> launches = copies_on_device(fixture, kernel, device, copies, scratch);
  const Index per_replay = is_emulated ? 1 : round_up(32, copies);
  const std::function<void()> enqueue = [&] {
    for (Index i = 0; i < per_replay; ++i) kernel.launch(launches[i % copies]);
  };
  const std::function<void()> replay = is_emulated ? enqueue : device.capture(enqueue);
  const auto time = [&](Index replays) {
    const auto start = std::chrono::steady_clock::now();
    for (Index i = 0; i < replays; ++i) replay();
    device.synchronize();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  };
  if (is_emulated) return time(1);
  time(2);
  const Index replays = 1 + static_cast<Index>(5000 / time(1));
  std::vector<double> times(rounds);
  for (double& round : times) round = time(replays) / static_cast<double>(replays * per_replay);
  std::ranges::sort(times);
  return times[rounds / 2];
}

struct BenchCommand {
  KernelOptions kernels;
  std::vector<std::string> lines;
  std::string model = "qwen3.5-27b";
  std::optional<Index> tensor_parallel, tokens;
  std::string json;

  std::vector<Case> cases_for(const Kernel& kernel, bool is_emulated) const {
    const Op& op = find_op(kernel.op);
    std::vector<Case> cases;
    for (const std::string& line : lines) {
      if (find_op(case_op_name(line)).name == op.name) cases.push_back(parse_case(op, line));
    }
    if (!lines.empty() || !op.preset) return cases;
    Case shaped = simplest_case(op);
    const Model shapes = find_model(model, tensor_parallel.value_or(2));
    for (const auto& [name, values] : preset_of(op, shapes, tokens.value_or(is_emulated ? 64 : 3296))) {
      if (shaped.settings.contains(name)) shaped.settings[name] = values.front();
    }
    for (const auto& [name, values] : kernel.serves) {
      if (shaped.settings.contains(name) && !contains(values, shaped.settings[name]))
        shaped.settings[name] = checked_value(op, name, values.front());
    }
    return {shaped};
  }

  int operator()() const {
    const Backend backend = kernels.open();
    Device& device = *backend.device;
    std::FILE* const table = json == "-" ? stderr : stdout;
    Report report;
    nlohmann::ordered_json rows = nlohmann::ordered_json::array();
    fmt::print(table, "On {}:\n{:<34} {:>10} {:>8}  case\n", device.description(), "kernel", "us", "GB/s");
    for (const Kernel& kernel : backend.kernels) {
      for (const Case& timed : cases_for(kernel, device.backend() == "emulator")) {
        const Fixture fixture = make_fixture(timed);
        const Result& result = report.results.emplace_back(
            Result{kernel.op, kernel.name, timed.text(), false, try_kernel(fixture, kernel, device)});
        if (result.verdict.status != Status::pass) {
          fmt::print(table, "{}", to_text(result));
          continue;
        }
        const double microseconds = microseconds_per_launch(fixture, kernel, device);
        const Index bytes = bytes_moved(fixture.call);
        fmt::print(table, "{:<34} {:>10.2f} {:>8.0f}  {}\n", printable(kernel.name), microseconds,
                   static_cast<double>(bytes) / microseconds / 1e3, timed.text());
        rows.push_back({{"kernel", kernel.name},
                        {"op", kernel.op},
                        {"case", timed.text()},
                        {"microseconds", microseconds},
                        {"bytes", bytes}});
      }
    }
    const std::string text = nlohmann::ordered_json{{"device", device.description()}, {"results", rows}}.dump(2) + "\n";
    if (!json.empty()) write_text(json, text);
    return report.exit_code();
  }
};

}  // namespace

void add_bench(const Command& root) {
  const Command command = root.subcommand("bench", "Time kernels, each after it has passed on the same case");
  const auto bench = std::make_shared<BenchCommand>();
  bench->kernels.declare(command);
  command.option("--case", bench->lines, "A case line to time; may be repeated. By default, the model's shapes");
  command.option("--model", bench->model, "One of " + join(model_names(), ", ") + " (default qwen3.5-27b)");
  command.option("--tp", bench->tensor_parallel, "The model's tensor-parallel size (default 2)", 1);
  command.option("--tokens", bench->tokens, "The length of the model's prefill (default 3296; 64 on the emulator)", 1,
                 1 << 20);
  command.option("--json", bench->json, "Write the times as JSON to this file, or - for standard output");
  command.action([bench] { return (*bench)(); });
}

}  // namespace radiance::cli
