#include <algorithm>

#include "../common.hpp"
#include "fills.hpp"
#include "radiance/reference/routes.hpp"

namespace radiance::ops {
namespace {

// Tokens that go to neighbouring rows of one block.
struct Run {
  Span tokens;
  Index block;
  Index row;
};

std::vector<Run> runs_of_tokens(const std::vector<double>& slots, Index page_size) {
  std::vector<Run> runs;
  for (Index token = 0; token < std::ssize(slots); ++token) {
    if (slots[token] < 0) continue;
    const auto slot = static_cast<Index>(slots[token]);
    if (token == 0 || slot % page_size == 0 || slots[token - 1] + 1 != slots[token])
      runs.push_back({{token, 0}, slot / page_size, slot % page_size});
    ++runs.back().tokens.count;
  }
  std::ranges::sort(runs, {}, [](const Run& run) { return std::pair(run.block, run.row); });
  return runs;
}

struct Write {
  Operand rows, cache, scale;

  // The runs are those of one block, whose other rows keep their bits.
  void expect_copies(Frame& f, std::span<const Run> runs) const {
    const Shape& shape = f.input(cache).shape;
    const Index block = runs.front().block;
    for (Index head = 0; head < shape[2]; ++head) {
      Index next = 0;
      const auto keep_up_to = [&](Index end) {
        const Region kept = cache(block, Span{next, end - next}, head, all);
        if (end > next) f.expect_copy(kept, kept);
      };
      for (const Run& run : runs) {
        keep_up_to(run.row);
        if (is_copy(f))
          f.expect_copy(cache(block, Span{run.row, run.tokens.count}, head, all), rows(run.tokens, head, all));
        next = run.row + run.tokens.count;
      }
      keep_up_to(shape[1]);
    }
  }

  void expect_quotients(Frame& f, std::span<const Run> runs) const {
    Equations e(f);
    Expression values = f.has(scale) ? e[rows] / reshape(e[scale], {}) : e[rows];
    if (const Format format = f.format(cache); domain_of(format) == Domain::code)
      values = clamp(values, -largest_finite(format), largest_finite(format));
    values = reshape(values, {1, values.extent(0), values.extent(1), -1});
    for (const Run& run : runs)
      e.expect(cache, slice(values, 1, run.tokens.begin, run.tokens.count), {run.block, run.row});
    expect_graph(f, e.graph);
  }

  bool is_copy(const Frame& f) const {
    const bool flushes = f.uses(step::flush_f16) && f.format(rows) == Format::f16;
    return !f.has(scale) && f.format(rows) == f.format(cache) && !flushes;
  }
};

}  // namespace

Op kv_cache_write() {
  OpBuilder op(
      "kv_cache_write", "Puts the keys and values of new tokens into a paged cache.",
      "k_cache[slot[t] / page_size, slot[t] % page_size] = k[t] / k_scale, clamped to the format;  likewise v");
  declare_dtype(op, false);
  op.choice({"cache_dtype", "The format of both caches", {"dtype", "dtype", "e4m3fn", "e4m3fn", "e4m3fnuz", "e5m2"}});
  const Axis tokens =
      op.axis({.name = "tokens", .item = "token", .doc = "new tokens", .max = 70000, .edges = {4, 16, 32, 128, 1024}});
  const CacheRows paged = declare_cache_slots(op, tokens);
  const Axis head_size = attention_fills::declare_head_size(op);
  const Axis heads = op.axis({.name = "kv_heads", .item = "head", .doc = "HKV", .max = 8, .edges = {1, 2, 4}});
  const Axis one = op.constant("one", "entry", 1);
  std::vector<Write> writes;
  for (const std::string name : {"k", "v"}) {
    Write& write = writes.emplace_back();
    write.rows = op.input(name, name == "k" ? "New keys" : "New values", {tokens, heads, head_size}, "dtype",
                          attention_fills::to_cache);
    write.cache = op.in_place(name + "_cache", "Rows that no token writes keep their bits",
                              {paged.blocks, paged.page_size, heads, head_size}, "cache_dtype", {});
    op[write.cache].permutes = op[write.cache].saturates = true;
    write.scale =
        attention_fills::declare_scale(op, name + "_scale", one, {"cache_dtype", {"e4m3fn", "e4m3fnuz", "e5m2"}});
  }
  op->preset = [](const Model& model, Index length) {
    return pinned({{"tokens", length},
                   {"page_size", 16},
                   {"head_size", model.at("attention_head_size")},
                   {"kv_heads", model.at("kv_heads")}});
  };
  return op.reference([=](Frame& frame) {
    const std::vector<Run> runs = runs_of_tokens(frame.input(paged.slot).values(), frame[paged.page_size]);
    std::vector<std::span<const Run>> blocks;
    for (auto first = runs.begin(); first != runs.end(); first += std::ssize(blocks.back()))
      blocks.emplace_back(first, std::ranges::upper_bound(first, runs.end(), first->block, {}, &Run::block));
    constexpr Index runs_per_graph = 64;
    for (const Write& write : writes) {
      frame.parallel(std::ssize(blocks), [&](Frame& f, Index i) { write.expect_copies(f, blocks[i]); });
      frame.parallel(write.is_copy(frame) ? 0 : ceil_div(std::ssize(runs), runs_per_graph), [&](Frame& f, Index i) {
        const Span some = piece(i, runs_per_graph, std::ssize(runs));
        write.expect_quotients(f, std::span(runs).subspan(some.begin, some.count));
      });
    }
  });
}

}  // namespace radiance::ops
