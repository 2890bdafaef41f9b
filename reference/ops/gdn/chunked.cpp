#include "chunked.hpp"

#include "fills.hpp"

namespace radiance::ops {

Chunked::Chunked(OpBuilder& builder, bool with_values, bool with_f32)
    : op(builder), batch(declare_chunked_batch(op)), heads(Heads::declare(op, with_values)) {
  declare_dtype(op, with_f32);
  gdn_fills::declare_decay(op);
  gdn_fills::declare_keys(op);
  declare_prefill_preset(op);
  // However short a sequence is, each of its heads takes a whole tile.
  op->work = [batch = batch, heads = heads, with_values](const Sizes& s) {
    const Index per_token = s[heads.key_size] * (with_values ? s[heads.value_size] : chunk_tokens) / 16 + 64;
    return s[heads.value_heads] * (s[batch.tokens] * per_token + s[batch.sequences] * 6000);
  };
}

Operand Chunked::keys(const char* name, const char* doc) const {
  return op.input(name, doc, {batch.tokens, heads.key_heads, heads.key_size}, "dtype", gdn_fills::key);
}

Operand Chunked::values(const char* name, const char* doc) const {
  return op.input(name, doc, per_value(), "dtype", gdn_fills::value);
}

Operand Chunked::summed_decay() const {
  return op.input("g", "The log decay, summed within each chunk of 64", {batch.tokens, heads.value_heads}, "f32",
                  gdn_fills::summed_log_decay);
}

Operand Chunked::beta() const {
  op.choice({"beta_dtype", "The format of beta", {"f32", "f32", "dtype"}});
  return op.input("beta", "The write strength", {batch.tokens, heads.value_heads}, "beta_dtype", gdn_fills::beta);
}

Operand Chunked::initial_state() const {
  return op.optional(op.input("initial_state", "Absent: zeros",
                              {batch.sequences, heads.value_heads, heads.value_size, heads.key_size}, "f32",
                              fills::moderate(0.25)));
}

Operand Chunked::final_state() const {
  return op.output("final_state", "The state after each sequence",
                   {batch.sequences, heads.value_heads, heads.value_size, heads.key_size}, "f32");
}

std::vector<Axis> Chunked::snapshots() const {
  return {declare_chunks(op, batch), heads.value_heads, heads.value_size, heads.key_size};
}

}  // namespace radiance::ops
