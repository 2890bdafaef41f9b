// What works on this machine, and what to do about the rest.
#include <fmt/format.h>
#include <sys/utsname.h>

#include <algorithm>
#include <numeric>

#include "command.hpp"
#include "radiance/check/run.hpp"
#include "radiance/core/error.hpp"
#include "radiance/device/backend.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

// Sends a pattern to the device's memory, and expects the download that `fetch` runs to bring it back.
void expect_round_trip(Device& device, std::byte* memory, Index bytes,
                       const std::function<void(const std::function<void()>&)>& fetch) {
  std::vector<std::uint32_t> sent(bytes / 4);
  std::vector<std::uint32_t> received(sent.size());
  std::iota(sent.begin(), sent.end(), 1);
  device.upload(memory, reinterpret_cast<const std::byte*>(sent.data()), bytes);
  device.synchronize();
  fetch([&] { device.download(reinterpret_cast<std::byte*>(received.data()), memory, bytes); });
  device.synchronize();
  if (received != sent) throw DeviceError("other bytes came back than were sent");
}

void at_once(const std::function<void()>& download) { download(); }

void try_copies(Device& device) { expect_round_trip(device, device.allocate(4096).get(), 4096, at_once); }

// As a far case does: ranges of unequal sizes, 16 GiB apart.
void try_virtual_memory(Device& device) {
  const Index page = device.page_bytes();
  if (page == 0) throw DeviceError("the runtime has none");
  const std::vector<Span> backed{{page, page}, {Index{16} << 30, 2 * page}};
  const std::shared_ptr<std::byte> memory = device.map(backed.back().end() + page, backed);
  for (const Span span : backed) expect_round_trip(device, memory.get() + span.begin, span.count, at_once);
}

void try_graphs(Device& device) {
  expect_round_trip(device, device.allocate(4096).get(), 4096,
                    [&](const std::function<void()>& download) { device.capture(download)(); });
}

class Checkup {
 public:
  bool has_found_trouble = false;

  /// Returns whether there is such a device.
  bool examine(const std::string& name) {
    fmt::print("\n{}\n", name);
    if (name != "emulator") show_targets(name);
    try {
      backend_ = name == "emulator" ? open_backend(name) : open_for_plugins(name);
    } catch (const NoDevice& error) {
      show("device", error.what(), advice_without_device(name));
      return false;
    }
    show("device", backend_.device->description() + (backend_.details.empty() ? "" : ": " + backend_.details));
    if (!probe("workers", [](Device&) {}, "Free the card's memory, or run kernels in the caller with --workers 0"))
      return true;
    probe("copies", try_copies, "Check that the runtime suits the driver and the card");
    if (is_virtual_memory_off()) {
      show("virtual memory", "switched off by RADIANCE_NO_VIRTUAL_MEMORY");
    } else {
      probe("virtual memory", try_virtual_memory, "Set RADIANCE_NO_VIRTUAL_MEMORY=1");
    }
    if (name != "emulator") probe("graphs", try_graphs, "Run with --set launch=eager --set launch=alternate");
    if (!backend_.kernels.empty()) try_kernels(name);
    return true;
  }

 private:
  static void show(std::string_view what, const std::string& outcome, std::string_view advice = {}) {
    fmt::print("  {:<16}{}\n", what, printable(outcome));
    if (!advice.empty()) fmt::print("  {:<16}{}.\n", "", advice);
  }

  static std::string_view advice_without_device(const std::string& name) {
    return name == "cuda" ? "With an NVIDIA card, check nvidia-smi and CUDA_VISIBLE_DEVICES"
                          : "With an AMD card, check access to /dev/kfd and /dev/dri, HIP_VISIBLE_DEVICES, and that "
                            "LD_LIBRARY_PATH leads to libamdhip64.so";
  }

  static std::string language_of(const std::string& name) { return name == "cuda" ? "CUDA" : "HIP"; }

  static void show_targets(const std::string& name) {
    try {
      show("built for", built_in_targets(name));
    } catch (const NoDevice& error) {
      show("built for", error.what(),
           fmt::format("Your own kernels run without them. To have them, configure with -DRADIANCE_{}=ON",
                       language_of(name)));
    }
  }

  // In a worker, so that a crash or a hang is an answer too. The watchdog times only launches, so this has its own end.
  bool probe(std::string_view what, const std::function<void(Device&)>& attempt, std::string_view advice) {
    std::string trouble;
    try {
      const Verdict verdict = isolate(*backend_.device, [&] {
        alarm(60);
        attempt(*backend_.device);
        return Verdict();
      });
      if (verdict.is_wrong()) trouble = verdict.findings.front().summary;
    } catch (const std::exception& error) {
      trouble = error.what();
    }
    has_found_trouble |= !trouble.empty();
    trouble.empty() ? show(what, "ok") : show(what, "FAILED: " + trouble, advice);
    return trouble.empty();
  }

  // One kernel on the vector units, and one on the matrix units.
  void try_kernels(const std::string& name) {
    const auto attempt = [&](Device& device) {
      for (const char* line : {"l2norm rows=5 channels=128 dtype=bf16", "skinny_gemm m=8 n=48 k=256 dtype=bf16"}) {
        const Op& op = find_op(case_op_name(line));
        const Kernel& kernel = *std::ranges::find(backend_.kernels, op.name, &Kernel::op);
        const Verdict verdict = try_kernel(make_fixture(parse_case(op, line)), kernel, device);
        if (verdict.status != Status::pass)
          throw DeviceError(line +
                            (": " + (verdict.is_wrong() ? verdict.findings[0].summary : join(verdict.notes, "; "))));
      }
    };
    const std::string advice = fmt::format(
        "If the card's target is not among those built for, configure with "
        "-DCMAKE_{}_ARCHITECTURES={}. Else report this output",
        language_of(name), name == "cuda" ? "NUMBER, such as 86" : "TARGET");
    probe("kernels", attempt, name == "emulator" ? "Report this output" : advice);
  }

  Backend backend_;
};

int check_up(const std::string& wanted) {
  const std::vector<std::string> names{"emulator", "cuda", "hip"};
  if (!wanted.empty() && !contains(names, wanted)) open_backend(wanted);
  utsname system{};
  uname(&system);
  fmt::print("radiance-diff {}, compiler {}; {} {} on {}\n", RADIANCE_VERSION, __VERSION__, system.sysname,
             system.release, system.machine);
  Checkup checkup;
  bool has_device = false;
  for (const std::string& name : names) {
    if (wanted.empty() || wanted == name) has_device |= checkup.examine(name);
  }
  return checkup.has_found_trouble ? 1 : has_device ? 0 : 3;
}

}  // namespace

void add_doctor(const Command& root) {
  const Command command = root.subcommand("doctor", "Say what works on this machine, and what to do about the rest");
  const auto backend = std::make_shared<std::string>();
  command.option("--backend", *backend, "Only emulator, cuda or hip. The exit code is 3 if there is no such device");
  command.action([backend] { return check_up(*backend); });
}

}  // namespace radiance::cli
